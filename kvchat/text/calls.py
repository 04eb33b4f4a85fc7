"""The forms in which models write tool calls. A family with a form of its own adds a row to FORMS."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvchat.core.strict_json import as_json
from kvchat.core.tags import REASONING_TAGS, any_of

from . import call_syntax as syntax

CALL_KEYS = frozenset({"name", "arguments", "parameters", "id", "type"})  # an object with any other is no call


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallForm:
    """How a model writes calls. `call`, `one` and `several` are Lark rules for what follows the first marker."""

    sign: str  # a pattern that a chat template has if it asks for this form
    markers: tuple[str, ...]  # texts that open calls
    call: str  # NAME stands for a tool's name, and ARGUMENTS for its schema
    one: str
    several: str
    write: Callable[[Sequence[Any]], str]  # a message's calls, for a template that leaves them out
    read: Callable[[str, int], tuple[list[Any], int]] = syntax.read_json  # what follows a marker
    closers: tuple[str, ...] = ()  # texts that may close calls
    inner_tags: tuple[str, ...] = ()
    may_be_bare: bool = False  # an answer that is one JSON object may be a call without a marker

    @property
    def tags(self) -> tuple[str, ...]:
        return (*self.markers, *self.inner_tags, *self.closers)


_HEAD = r'"{\"name\": \"" NAME "\", \"arguments\": "'
_OBJECT = f'{_HEAD} ARGUMENTS "}}"'
_LIST_OF_ONE = '" "? "[" call "]"'
_LIST = '" "? "[" call (", " call)* "]"'

MISTRAL_NAMED = CallForm(
    sign=r"\[ARGS\]",
    markers=("[TOOL_CALLS]",),
    inner_tags=("[CALL_ID]", "[ARGS]"),
    call=r"NAME /(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]/ ARGUMENTS",
    one="call",
    several='call ("[TOOL_CALLS]" call)*',
    write=syntax.write_named,
    read=syntax.read_named_or_json,
)
MISTRAL_LIST = CallForm(
    sign=r"\[TOOL_CALLS\]",
    markers=("[TOOL_CALLS]",),
    call=_OBJECT,
    one=_LIST_OF_ONE,
    several=_LIST,
    write=lambda calls: f"[TOOL_CALLS]{syntax.write_json(calls)}",
    read=syntax.read_named_or_json,
)
HERMES = CallForm(
    sign=r"(?s)\A(?!.*<function=).*<tool_call>",  # others have XML inside the same tags
    markers=("<tool_call>",),
    closers=("</tool_call>",),
    call=rf'"\n" {_HEAD} ARGUMENTS "}}\n</tool_call>"',
    one="call",
    several=r'call ("\n<tool_call>" call)*',
    write=syntax.write_tagged,
)
PHI = CallForm(
    sign=r"<\|/tool(_call)?\|>",
    markers=("<|tool_call|>",),
    closers=("<|/tool_call|>",),
    call=_OBJECT,
    one=f'{_LIST_OF_ONE} "<|/tool_call|>"',
    several=f'{_LIST} "<|/tool_call|>"',
    write=lambda calls: f"<|tool_call|>{syntax.write_json(calls)}<|/tool_call|>",
)
GRANITE = CallForm(
    sign=r"<\|tool_call\|>",
    markers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 spells it in plain text
    closers=("</tool_call>",),
    call=_OBJECT,
    one=_LIST_OF_ONE,
    several=_LIST,
    write=lambda calls: f"<|tool_call|>{syntax.write_json(calls)}",
)
LLAMA = CallForm(
    sign=r'<\|python_tag\|>|"parameters": ',
    markers=("<|python_tag|>",),
    may_be_bare=True,
    # Split into JSON's own lexemes, because the lexer never goes back, and a JSON answer may begin the same way.
    call=r'"{" "\"name\"" ":" " " "\"" NAME "\", \"parameters\": " ARGUMENTS "}"',
    one="call",
    several="call",  # its template takes no more
    write=syntax.write_bare,
)
FORMS = (MISTRAL_NAMED, MISTRAL_LIST, HERMES, PHI, GRANITE, LLAMA)  # a template has the first whose sign it shows

# Any marker is read, and Hermes' form is written.
UNKNOWN = replace(
    HERMES,
    sign="",
    markers=tuple(dict.fromkeys(marker for form in (HERMES, *FORMS) for marker in form.markers)),
    closers=tuple(closer for form in FORMS for closer in form.closers),
    may_be_bare=True,
    read=syntax.read_named_or_json,
)
# These are text in a reply, even where a tokenizer calls them special.
REPLY_TAGS = frozenset((*REASONING_TAGS, *REASONING_TAGS.values(), *(tag for form in FORMS for tag in form.tags)))


def form_of(template: str) -> CallForm:
    return next((form for form in FORMS if re.search(form.sign, template)), UNKNOWN)


def read_calls(text: str, form: CallForm, names: Collection[str]) -> tuple[str, list[ToolCall]]:
    """Takes the calls out of an answer. One that is malformed, cut short or of an unknown tool stays in the text."""
    calls: list[ToolCall] = []
    rest = ""
    position = 0
    if form.may_be_bare:
        bare, end = _calls_at(text, 0, form, names, is_bare=True)
        if bare and end == len(text):
            return "", bare
    markers = any_of(form.markers)
    while marker := markers.search(text, position):
        found, end = _calls_at(text, marker.end(), form, names)
        rest += text[position : marker.start() if found else end]
        calls += found
        position = end
    rest += text[position:]
    return (rest.rstrip() if calls else rest), calls


def _calls_at(
    text: str, position: int, form: CallForm, names: Collection[str], is_bare: bool = False
) -> tuple[list[ToolCall], int]:
    """Those that follow one marker, and where they end."""
    calls = []
    while True:
        try:
            values, end = form.read(text, position)
            calls += [_as_call(each, names, is_bare) for each in values]
        except (ValueError, RecursionError):
            return calls, position
        end = syntax.after_space(text, end)
        closer = next((closer for closer in form.closers if text.startswith(closer, end)), "")
        position = syntax.after_space(text, end + len(closer))
        if not text.startswith(";", position):  # Llama 3's separator
            return calls, position
        position += 1


def _as_call(value: Any, names: Collection[str], is_bare: bool) -> ToolCall:
    if not isinstance(value, dict) or str(value.get("name")) not in names:
        raise ValueError("no call of a known tool")
    if is_bare and "parameters" not in value:
        raise ValueError("an answer in JSON")
    if not value.keys() <= CALL_KEYS:
        raise ValueError("some other object with a name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = syntax.DECODER.decode(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    as_json([value["name"], arguments], "A call")  # raises for NaN, which could not be passed on
    return ToolCall(str(value["name"]), arguments)
