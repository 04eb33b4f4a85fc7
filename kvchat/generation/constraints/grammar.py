"""From what a reply must obey to a grammar, in llguidance's Lark syntax. Names in capitals are regular patterns."""

import json
import re
from collections.abc import Iterable

from kvchat.core.tags import REASONING_TAGS
from kvchat.text.calls import CallForm
from kvchat.text.channels import Channels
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
    rules = _answer_rules(spec, enforcement, layout) + _json_rules(enforcement)
    if layout.channels and layout.headers:
        return "\n".join(_message_rules(spec, enforcement, layout.channels) + rules)
    tags = layout.reasoning_tags
    space = " " if drops_first_space else ""
    rules += _call_rules(spec, enforcement, layout.call_form)
    lead = _optional(space) if layout.is_exact else r"/\s*/"  # what the parser skips before a tag
    openings = [f"{lead} {quoted(tag)}" for tag in tags]
    rules += _body_rules("at_once", spec, layout, padding=space, forbidden=openings)
    if not tags:
        return "\n".join(["start: at_once", *rules])
    blocks = " | ".join(f"{quoted(tag)} {ANYTHING} {quoted(REASONING_TAGS[tag])}" for tag in tags)
    rules.append(f"reasoning[lazy]: {lead} ({blocks})")
    rules += _body_rules("afterwards", spec, layout, padding="\n" * GAP, forbidden=[])
    start = "start: at_once | reasoning afterwards"
    if (form := layout.call_form) and form.ends_reasoning:
        rules.append(f"unclosed[lazy]: {lead} {either(map(quoted, tags))} {ANYTHING} {quoted(form.markers[0])}")
        start += " | unclosed calls"
    return "\n".join([start, *rules])


def _message_rules(spec: OutputSpec, enforcement: Enforcement, channels: Channels) -> list[str]:
    """Messages of free text, and then the answer or a call.

    A header is in one lexeme with its free text, since only the text's end tells whether it is the last.
    """
    headers = channels.headers
    assert headers

    def header(*kinds: str) -> str:
        return f"{either(map(quoted, kinds))} /{headers.content_type}/? {quoted(headers.body)}"

    for_user = [headers.answer] if spec.is_exact else [headers.answer, headers.remark]
    earlier = [headers.reasoning] if spec.is_exact else [headers.reasoning, *for_user]
    rules = [f"MESSAGE: {header(*earlier)} ({_without(channels.tags)}) {quoted(channels.end)}"]
    lasts = []
    if enforcement.answer and not spec.requires_call:
        rules.append(f"LAST: {header(*for_user)}")
        lasts.append("LAST answer")
    elif not spec.requires_call:
        rules.append(f"LAST: {header(*for_user)} (ANSWER & {_without(channels.tags)})")
        lasts.append("LAST")
    for number, (name, grammar) in enumerate(enforcement.arguments.items()):
        rules.append(f"CALL_{number}: {header(*(call.replace('NAME', name) for call in headers.calls))}")
        lasts.append(f"CALL_{number} {grammar.start}")
    return [f"start: (MESSAGE {quoted(headers.start)})* {either(lasts)}", *rules]


def _body_rules(name: str, spec: OutputSpec, layout: Layout, padding: str, forbidden: list[str]) -> list[str]:
    """The answer or the calls. They may follow `padding`, and begin with nothing `forbidden`."""
    form = layout.call_form
    pattern = name.upper()
    rules = []
    bodies = []
    if form and form.may_be_unmarked and not form.looks_like_answer:
        forbidden = [*forbidden, either(map(_after_space, form.unmarked_openings(sorted(layout.tool_names))))]
        bodies.append("unmarked")
    if spec.options.schema is not None and not spec.requires_call:
        bodies.append(f"{_optional(padding)} answer")
    elif not spec.requires_call:
        rules.append(f"{pattern}: {_padded('ANSWER' + _not_starting_with(forbidden), padding)}")
        bodies.append(pattern)
    if form and (spec.is_exact or form.looks_like_answer):
        bodies.append(f"{_optional(padding)} {quoted(form.markers[0])}{'?' * form.looks_like_answer} calls")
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
        plain = f" & {_without(layout.channels.tags)}" if layout.channels else ""
        return [f"ANSWER: ({pattern_rule(options)}){_not_starting_with(list(map(quoted, markers)))}{plain}"]
    if form and form.looks_like_answer:  # free text, which must not pass for a call
        return [rf"ANSWER: /\s*([^\s{{](?s:.*))?/ & {_without(form.markers)}"]
    return [f"ANSWER: {ANYTHING}"]


def _call_rules(spec: OutputSpec, enforcement: Enforcement, form: CallForm | None) -> list[str]:
    if form is None:
        return []
    is_lax = not spec.insists
    tail = _part(form.parts[2], form, is_lax)
    rests = {name: f"{grammar.start} {tail}" for name, grammar in enforcement.arguments.items()}
    rules = [f"call: {either(f'{_head(name, form, is_lax)} {rest}' for name, rest in rests.items())}"]
    others = f"({quoted(form.separator)} call)*" if spec.allows_several_calls and form.takes_several else ""
    opening = form.opening and f'" "? {quoted(form.opening)}'
    calls = f"{opening} call {others} {form.closing and quoted(form.closing)}"
    more = ""
    if is_lax:  # text may follow, as it may without a grammar
        more = "(more_text calls | ANSWER)?"
        rules.append(f"more_text[lazy]: {ANYTHING} {quoted(form.markers[0])}")
        calls += form.mention and f" | {SPACE}? /{form.mention}/"
    rules.append(f"calls: ({calls}) {more}")
    if form.may_be_unmarked and not form.looks_like_answer:
        # Each begins with one lexeme, since the lexer never goes back, and an answer may begin the same way.
        firsts = (f"{_after_space(start)} {rest}" for start, rest in zip(form.unmarked_openings(rests), rests.values()))
        closing, closer, _ = form.closing.partition(form.closers[0])
        rules.append(f"unmarked: {either(firsts)} {others} {quoted(closing)} {quoted(closer)}? {more}")
    return rules


def _head(name: str, form: CallForm, is_lax: bool) -> str:
    """A call up to its arguments."""
    if form.is_json:
        return _part(form.head(name), form, is_lax)
    before, between, _ = form.parts
    space = f"{SPACE}?" if is_lax else ""
    call_id = form.call_id and f"/{form.call_id}/?"
    return f"{space} {quoted(before + name)} {call_id} {quoted(between)}"


def _after_space(text: str) -> str:
    return rf"/\s*{re.escape(text)}/"


def _part(text: str, form: CallForm, is_lax: bool) -> str:
    """Of a call. If it `is_lax`, any white space may stand between the lexemes of one in JSON."""
    if not form.is_json:
        return text and quoted(text)
    lexemes = re.findall(rf'{_LITERAL}|[^\s"{{}}:,]+|.', text, re.DOTALL)
    if is_lax:
        spaced = "".join(f"{SPACE}? {quoted(lexeme)} " for lexeme in lexemes if not lexeme.isspace())
        return spaced + f"{SPACE}? " * text[-1].isspace()
    # The lexer never goes back, so where an answer may begin as a call does, both must be cut alike.
    return " ".join(map(quoted, lexemes)) if form.looks_like_answer else quoted(text)


def _json_rules(enforcement: Enforcement) -> list[str]:
    lines = dict.fromkeys(line for grammar in enforcement.grammars for line in grammar.lines)
    return [*lines, _ANY_TOKENS] if lines else []


def may_occur(stops: list[str], spec: OutputSpec, enforcement: Enforcement, form: CallForm | None) -> bool:
    """Whether a constrained answer or call may hold any stop string. In JSON, any order of its lexemes counts."""
    pieces = [lexeme for grammar in enforcement.grammars for lexeme in grammar.lexemes]
    if form:
        texts = [*form.markers, *enforcement.arguments, *form.parts, form.opening, form.separator, form.closing]
        pieces += map(quoted, filter(None, texts))
        pieces += [f"/{form.call_id}/"] * bool(form.call_id)
    patterns = [f"({SPACE}? {either(pieces)})*"] if pieces else []
    if spec.constrains_answer and not enforcement.answer:
        patterns.append(pattern_rule(spec.options))
    return may_hold(_json_rules(enforcement), either(patterns), stops)


def _optional(padding: str) -> str:
    """Matches any part of `padding`, or nothing. `padding` repeats one character."""
    return f"/{json.dumps(padding[0])[1:-1]}{{1,{len(padding)}}}/?" if padding else ""


def _without(texts: Iterable[str]) -> str:
    """Matches any text that holds none of them."""
    return f"{ANYTHING} & ~({ANYTHING} {either(map(quoted, texts))} {ANYTHING})"


def _not_starting_with(patterns: list[str]) -> str:
    return "".join(f" & ~({pattern} {ANYTHING})" for pattern in patterns)


def _padded(pattern: str, padding: str) -> str:
    """Padding is stripped from a reply, so a text that begins with the same character must follow all of it."""
    if not padding:
        return pattern
    unlike = pattern + _not_starting_with([quoted(padding[0])])
    return f"{quoted(padding)} ({pattern}) | {_optional(padding[1:])} ({unlike})"
