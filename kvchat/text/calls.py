"""The forms in which models write tool calls, and how they are read."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from kvchat.core.strict_json import as_json

from .tokenizer import any_of
from .tools import NAME


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallForm:
    """How a model writes calls. `call`, `one` and `several` are Lark rules for what follows the first marker."""

    markers: tuple[str, ...]  # texts that open calls
    may_be_bare: bool  # an answer that is one JSON object may be a call without a marker
    call: str  # NAME stands for a tool's name, and ARGUMENTS for its schema
    one: str
    several: str


_HEAD = r'"{\"name\": \"" NAME "\", \"arguments\": "'
HERMES = CallForm(
    markers=("<tool_call>",),
    may_be_bare=False,
    call=rf'"\n" {_HEAD} ARGUMENTS "}}\n</tool_call>"',
    one="call",
    several=r'call ("\n<tool_call>" call)*',
)
LLAMA = CallForm(
    markers=("<|python_tag|>",),
    may_be_bare=True,
    # Split into JSON's own lexemes, because the lexer never goes back, and a JSON answer may begin the same way.
    call=r'"{" "\"name\"" ":" " " "\"" NAME "\", \"parameters\": " ARGUMENTS "}"',
    one="call",
    several="call",  # its template takes no more
)
MISTRAL_LIST = CallForm(
    markers=("[TOOL_CALLS]",),
    may_be_bare=False,
    call=f'{_HEAD} ARGUMENTS "}}"',
    one='" "? "[" call "]"',
    several='" "? "[" call (", " call)* "]"',
)
MISTRAL_NAMED = CallForm(
    markers=("[TOOL_CALLS]",),
    may_be_bare=False,
    call=r"NAME /(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]/ ARGUMENTS",
    one="call",
    several='call ("[TOOL_CALLS]" call)*',
)
UNKNOWN = replace(HERMES, markers=HERMES.markers + LLAMA.markers + MISTRAL_LIST.markers, may_be_bare=True)


def form_of(template: str) -> CallForm:
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL_LIST
    if "<tool_call>" in template:
        return UNKNOWN if "<function=" in template else HERMES  # the former has XML inside the tags
    if "<|python_tag|>" in template or '"parameters": ' in template:
        return LLAMA
    return UNKNOWN


def as_hermes(call: Any) -> str:
    """One of a message's `tool_calls`."""
    function = call.get("function", call) if isinstance(call, dict) else call
    return f"<tool_call>\n{json.dumps(function, ensure_ascii=False)}\n</tool_call>"


_NAME_FIRST = re.compile(rf"\s*({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]")
_SPACE = re.compile(r"\s*")
_AFTER_CALL = re.compile(r"\s*(?:</tool_call>)?\s*")


def read_calls(text: str, form: CallForm, names: Collection[str]) -> tuple[str, list[ToolCall]]:
    """Takes the calls out of an answer. One that is malformed, cut short or of an unknown tool stays in the text."""
    calls: list[ToolCall] = []
    rest = ""
    position = 0
    if form.may_be_bare:
        bare, end = _calls_at(text, 0, names, is_bare=True)
        if bare and end == len(text):
            return "", bare
    markers = any_of(form.markers)
    while marker := markers.search(text, position):
        found, end = _calls_at(text, marker.end(), names)
        rest += text[position : marker.start() if found else end]
        calls += found
        position = end
    rest += text[position:]
    return (rest.rstrip() if calls else rest), calls


def _calls_at(text: str, position: int, names: Collection[str], is_bare: bool = False) -> tuple[list[ToolCall], int]:
    """Those that follow one marker, and where they end."""
    calls = []
    while True:
        try:
            if named := _NAME_FIRST.match(text, position):
                arguments, end = _json_at(text, named.end())
                value = {"name": named[1], "arguments": arguments}
            else:
                value, end = _json_at(text, position)
            values = value if isinstance(value, list) and value else [value]
            calls += [_as_call(each, names, is_bare) for each in values]
        except (ValueError, RecursionError):
            return calls, position
        position = _skip(_AFTER_CALL, text, end)
        if not text.startswith(";", position):  # Llama 3's separator
            return calls, position
        position += 1


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position


def _json_at(text: str, position: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, _skip(_SPACE, text, position))


def _as_call(value: Any, names: Collection[str], is_bare: bool) -> ToolCall:
    if not isinstance(value, dict) or str(value.get("name")) not in names:
        raise ValueError("no call of a known tool")
    if is_bare and "parameters" not in value:
        raise ValueError("an answer in JSON")
    if not value.keys() <= {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError("some other object with a name")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    as_json([value["name"], arguments], "A call")  # raises for NaN, which could not be passed on
    return ToolCall(str(value["name"]), arguments)
