"""From what a reply must obey to a grammar, in llguidance's Lark syntax. Names in capitals are regular patterns."""

import json
from collections.abc import Mapping
from typing import Any

from kvchat.core.tags import REASONING_TAGS
from kvchat.text.calls import CallForm
from kvchat.text.parsing import GAP, Layout

from .demands import Demands
from .options import Options
from .schemas import narrowed

# With unbounded white space a small model can pad for ever. This also replaces a schema's own such settings.
_JSON_SETTINGS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,32}"}}
_ANYTHING = "/(?s:.*)/"


def reply_grammar(demands: Demands, layout: Layout, drops_first_space: bool) -> str:
    """It allows only replies from which the parser takes an answer or calls that obey."""
    tags = layout.reasoning_tags
    space = " " if drops_first_space else ""
    rules = _answer_rules(demands, layout) + _call_rules(demands, layout.call_form)
    lead = _optional(space) if layout.is_exact else r"/\s*/"  # what the parser skips before a tag
    openings = [f"{lead} {_quoted(tag)}" for tag in tags]
    rules += _body_rules("at_once", demands, layout, padding=space, forbidden=openings)
    if not tags:
        return "\n".join(["start: at_once", *rules])
    blocks = " | ".join(f"{_quoted(tag)} {_ANYTHING} {_quoted(REASONING_TAGS[tag])}" for tag in tags)
    rules.append(f"reasoning[lazy]: {lead} ({blocks})")
    rules += _body_rules("afterwards", demands, layout, padding="\n" * GAP, forbidden=[])
    return "\n".join(["start: at_once | reasoning afterwards", *rules])


def _body_rules(name: str, demands: Demands, layout: Layout, padding: str, forbidden: list[str]) -> list[str]:
    """The answer or the calls. They may follow `padding`, and begin with nothing `forbidden`."""
    form = layout.call_form
    pattern = name.upper()
    rules = []
    bodies = []
    if demands.options.schema is not None and not demands.requires_call:
        bodies.append(f"{_optional(padding)} answer")
    elif not demands.requires_call:
        rules.append(f"{pattern}: {_padded('ANSWER' + _not_starting_with(forbidden), padding)}")
        bodies.append(pattern)
    if form and (demands.is_exact or form.may_be_bare):
        bodies.append(f"{_optional(padding)} {_quoted(form.markers[0])}{'?' * form.may_be_bare} calls")
    elif form:
        text = _padded(_ANYTHING + _not_starting_with(forbidden), padding)
        rules.append(f"{name}_text[lazy]: ({text}) {_quoted(form.markers[0])}")
        bodies.append(f"{name}_text calls")
    return [*rules, f"{name}: {' | '.join(bodies)}"]


def _answer_rules(demands: Demands, layout: Layout) -> list[str]:
    options = demands.options
    form = layout.call_form
    if options.schema is not None:
        return [f"answer: {schema_rule(options.schema)}"]
    if demands.constrains_answer:
        markers = form.markers if form else ()
        return [f"ANSWER: ({pattern_rule(options)}){_not_starting_with(list(map(_quoted, markers)))}"]
    if form and form.may_be_bare:  # free text, which must not pass for a call
        marker = " | ".join(map(_quoted, form.markers))
        return [rf"ANSWER: /\s*([^\s{{](?s:.*))?/ & ~({_ANYTHING} ({marker}) {_ANYTHING})"]
    return [f"ANSWER: {_ANYTHING}"]


def _call_rules(demands: Demands, form: CallForm | None) -> list[str]:
    if form is None:
        return []
    schemas = demands.argument_schemas()
    rules = []
    for number, (name, schema) in enumerate(schemas.items()):
        call = form.call.replace("ARGUMENTS", f"arguments_{number}").replace("NAME", _quoted(name))
        rules += [f"call_{number}: {call}", f"arguments_{number}: {schema_rule(schema)}"]
    rules.append(f"call: {' | '.join(f'call_{number}' for number in range(len(schemas)))}")
    rules.append(f"calls: {form.several if demands.allows_several_calls else form.one}")
    return rules


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def schema_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**narrowed(schema), **_JSON_SETTINGS})}"


def pattern_rule(options: Options) -> str:
    from llguidance import regex_to_lark

    if options.regex is not None:
        return f"/{regex_to_lark(options.regex, 'dw')}/"  # \d and \w are ASCII, as in a schema
    return " | ".join(map(_quoted, options.choice or ()))


def _optional(padding: str) -> str:
    """Matches any part of `padding`, or nothing. `padding` repeats one character."""
    return f"/{json.dumps(padding[0])[1:-1]}{{1,{len(padding)}}}/?" if padding else ""


def _not_starting_with(patterns: list[str]) -> str:
    return "".join(f" & ~({pattern} {_ANYTHING})" for pattern in patterns)


def _padded(pattern: str, padding: str) -> str:
    """Padding is stripped from a reply, so a text that begins with the same character must follow all of it."""
    if not padding:
        return pattern
    unlike = pattern + _not_starting_with([_quoted(padding[0])])
    return f"{_quoted(padding)} ({pattern}) | {_optional(padding[1:])} ({unlike})"
