"""From what a reply must obey to a grammar, in llguidance's Lark syntax. Names in capitals are regular patterns."""

import json
import re

from kvchat.core.tags import REASONING_TAGS
from kvchat.text.calls import CallForm
from kvchat.text.parsing import GAP, Layout

from .json_grammar import SPACE
from .lark import ANYTHING, either, quoted
from .output_spec import OutputSpec
from .validate import Enforcement, may_hold, pattern_rule

_LITERAL = r'"(?:\\.|[^"\\])*"'
# llguidance would hold a model to the usual tokens for a text that is certain, such as the rest of `true`.
_ANY_TOKENS = '%llguidance {"no_forcing": true}'


def reply_grammar(spec: OutputSpec, enforcement: Enforcement, layout: Layout, drops_first_space: bool) -> str:
    """It allows only replies from which the parser takes an answer or calls that obey."""
    tags = layout.reasoning_tags
    space = " " if drops_first_space else ""
    rules = _answer_rules(spec, enforcement, layout) + _call_rules(spec, enforcement, layout.call_form)
    rules += _json_rules(enforcement)
    lead = _optional(space) if layout.is_exact else r"/\s*/"  # what the parser skips before a tag
    openings = [f"{lead} {quoted(tag)}" for tag in tags]
    rules += _body_rules("at_once", spec, layout, padding=space, forbidden=openings)
    if not tags:
        return "\n".join(["start: at_once", *rules])
    blocks = " | ".join(f"{quoted(tag)} {ANYTHING} {quoted(REASONING_TAGS[tag])}" for tag in tags)
    rules.append(f"reasoning[lazy]: {lead} ({blocks})")
    rules += _body_rules("afterwards", spec, layout, padding="\n" * GAP, forbidden=[])
    return "\n".join(["start: at_once | reasoning afterwards", *rules])


def _body_rules(name: str, spec: OutputSpec, layout: Layout, padding: str, forbidden: list[str]) -> list[str]:
    """The answer or the calls. They may follow `padding`, and begin with nothing `forbidden`."""
    form = layout.call_form
    pattern = name.upper()
    rules = []
    bodies = []
    if spec.options.schema is not None and not spec.requires_call:
        bodies.append(f"{_optional(padding)} answer")
    elif not spec.requires_call:
        rules.append(f"{pattern}: {_padded('ANSWER' + _not_starting_with(forbidden), padding)}")
        bodies.append(pattern)
    if form and (spec.is_exact or form.may_be_bare):
        bodies.append(f"{_optional(padding)} {quoted(form.markers[0])}{'?' * form.may_be_bare} calls")
    elif form:
        text = _padded(ANYTHING + _not_starting_with(forbidden), padding)
        rules.append(f"{name}_text[lazy]: ({text}) {quoted(form.markers[0])}")
        bodies.append(f"{name}_text calls")
    return [*rules, f"{name}: {' | '.join(bodies)}"]


def _answer_rules(spec: OutputSpec, enforcement: Enforcement, layout: Layout) -> list[str]:
    options = spec.options
    form = layout.call_form
    if enforcement.answer:
        return [f"answer: {enforcement.answer.start}"]
    if spec.constrains_answer:
        markers = form.markers if form else ()
        return [f"ANSWER: ({pattern_rule(options)}){_not_starting_with(list(map(quoted, markers)))}"]
    if form and form.may_be_bare:  # free text, which must not pass for a call
        marker = " | ".join(map(quoted, form.markers))
        return [rf"ANSWER: /\s*([^\s{{](?s:.*))?/ & ~({ANYTHING} ({marker}) {ANYTHING})"]
    return [f"ANSWER: {ANYTHING}"]


def _call_rules(spec: OutputSpec, enforcement: Enforcement, form: CallForm | None) -> list[str]:
    if form is None:
        return []
    calls = []
    for name, grammar in enforcement.arguments.items():
        sides = [side.replace("NAME", quoted(name)) for side in form.call.split("ARGUMENTS")]
        if form.may_be_bare or not spec.insists:
            sides = [_in_lexemes_of_json(side, is_lax=not spec.insists) for side in sides]
        calls.append(f" {grammar.start} ".join(sides))
    calls_rule = form.several if spec.allows_several_calls else form.one
    if not spec.insists:  # text may follow, as it may without a grammar
        more = f"more_text[lazy]: {ANYTHING} {quoted(form.markers[0])}"
        if not form.call.startswith("NAME"):  # a marker that no JSON follows is only mentioned
            calls_rule += rf" | {SPACE}? /[^\s{{\[]/"
        return [f"call: {' | '.join(calls)}", f"calls: ({calls_rule}) (more_text calls | ANSWER)?", more]
    return [f"call: {' | '.join(calls)}", f"calls: {calls_rule}"]


def _in_lexemes_of_json(rule: str, is_lax: bool) -> str:
    """Cuts literals where JSON is cut, since the lexer never goes back, and an answer may begin as a call does.

    If it `is_lax`, any white space may stand between them.
    """

    def cut(literals: re.Match[str]) -> str:
        text = "".join(map(json.loads, re.findall(_LITERAL, literals[0])))
        lexemes = re.findall(rf'{_LITERAL}|[^\s"{{}}:,]+|.', text, re.DOTALL)
        if not is_lax:
            return "".join(f"{quoted(lexeme)} " for lexeme in lexemes)
        spaced = "".join(f"{SPACE}? {quoted(lexeme)} " for lexeme in lexemes if not lexeme.isspace())
        return spaced + f"{SPACE}? " * text[-1].isspace()

    return re.sub(rf"(?:{_LITERAL} *)+", cut, rule)


def _json_rules(enforcement: Enforcement) -> list[str]:
    lines = dict.fromkeys(line for grammar in enforcement.grammars for line in grammar.lines)
    return [*lines, _ANY_TOKENS] if lines else []


def may_occur(stops: list[str], spec: OutputSpec, enforcement: Enforcement, form: CallForm | None) -> bool:
    """Whether a constrained answer or call may hold any stop string. In JSON, any order of its lexemes counts."""
    pieces = [lexeme for grammar in enforcement.grammars for lexeme in grammar.lexemes]
    if form:
        pieces += map(quoted, [*form.markers, *enforcement.arguments])
        pieces += re.findall(rf"{_LITERAL}|/(?:\\.|[^/\\])+/", f"{form.call} {form.one} {form.several}")
    patterns = [f"({SPACE}? {either(pieces)})*"] if pieces else []
    if spec.constrains_answer and not enforcement.answer:
        patterns.append(pattern_rule(spec.options))
    return may_hold(_json_rules(enforcement), either(patterns), stops)


def _optional(padding: str) -> str:
    """Matches any part of `padding`, or nothing. `padding` repeats one character."""
    return f"/{json.dumps(padding[0])[1:-1]}{{1,{len(padding)}}}/?" if padding else ""


def _not_starting_with(patterns: list[str]) -> str:
    return "".join(f" & ~({pattern} {ANYTHING})" for pattern in patterns)


def _padded(pattern: str, padding: str) -> str:
    """Padding is stripped from a reply, so a text that begins with the same character must follow all of it."""
    if not padding:
        return pattern
    unlike = pattern + _not_starting_with([quoted(padding[0])])
    return f"{quoted(padding)} ({pattern}) | {_optional(padding[1:])} ({unlike})"
