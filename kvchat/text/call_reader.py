"""Takes the calls out of an answer. One that is malformed, cut short or of an unknown tool stays in the text."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kvchat.core.strict_json import as_json
from kvchat.core.tags import any_of

from .calls import CALL_KEYS, CallForm, ToolCall
from .notations import JSON
from .open_cursor import OpenCursor
from .tools import NAME
from .values import DECODER, Bare, Cursor

# Is given a call, and the texts of its bare arguments that were read as no strings. Says which are strings after all.
StringFinder = Callable[[ToolCall, dict[str, str]], Collection[str]]


@dataclass(frozen=True)
class CallReader:
    form: CallForm
    names: Collection[str]
    find_strings: StringFinder = lambda call, texts: ()
    is_open: bool = False  # the text is still being written, so the last call may have only some of its arguments

    def read(self, text: str) -> tuple[str, list[ToolCall]]:
        """The text around the calls, and the calls."""
        calls: list[ToolCall] = []
        rest = ""
        position = 0
        if text.lstrip().startswith(self.form.unmarked_openings(self.names)):
            unmarked, end = self._calls_at(text, 0, is_unmarked=True)
            if end == len(text) or not self.form.looks_like_answer:
                calls, position = unmarked, end
        markers = any_of(self.form.markers)
        while marker := markers.search(text, position):
            found, end = self._calls_at(text, marker.end())
            rest += text[position : marker.start() if found else end]
            calls += found
            position = end
        rest += text[position:]
        return (rest.rstrip() if calls else rest), calls

    def read_body(self, name: str, text: str) -> tuple[list[ToolCall], int]:
        """The call whose name was in a header, if `text` begins with its arguments; and where those end."""
        head = self.form.head(name)
        calls, end = self._calls_at(head + text, 0)
        return calls, max(end - len(head), 0)

    def _calls_at(self, text: str, position: int, is_unmarked: bool = False) -> tuple[list[ToolCall], int]:
        """Those that follow one marker, and where they end."""
        calls = []
        while True:
            try:
                values, cursor = _read_any(text, position, self.form, OpenCursor if self.is_open else Cursor)
                calls += [self._as_call(each, is_unmarked) for each in values]
            except (ValueError, RecursionError):
                return calls, position
            cursor.skip_space()
            cursor.match(any_of(self.form.closers))
            cursor.skip_space()
            goes_on = cursor.take(";")  # Llama 3's separator
            position = cursor.position
            if not goes_on:
                return calls, position

    def _as_call(self, value: Any, is_unmarked: bool) -> ToolCall:
        if not isinstance(value, dict) or str(value.get("name")) not in self.names:
            raise ValueError("no call of a known tool")
        if is_unmarked and self.form.looks_like_answer and "parameters" not in value:
            raise ValueError("an answer in JSON")
        if self.is_open and not value.keys() & {"arguments", "parameters"}:
            raise ValueError("a name that may go on")
        if not value.keys() <= CALL_KEYS:
            raise ValueError("some other object with a name")
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = DECODER.decode(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are no object")
        as_json([value["name"], arguments], "A call")  # raises for NaN, which could not be passed on
        return self._typed(str(value["name"]), arguments)

    def _typed(self, name: str, arguments: dict[str, Any]) -> ToolCall:
        """Only its tool's schema tells whether a bare 3 is a number."""
        parsed = {key: each.parsed for key, each in arguments.items() if isinstance(each, Bare)}
        texts = {key: str(arguments[key]) for key, each in parsed.items() if not isinstance(each, str)}
        call = ToolCall(name, arguments | parsed)
        strings = self.find_strings(call, texts) if texts else ()
        return ToolCall(name, call.arguments | {key: texts[key] for key in strings})


def _read_any(text: str, position: int, form: CallForm, kind: type[Cursor]) -> tuple[list[Any], Cursor]:
    """Objects with a `name` and `arguments`. JSON is read after any marker, with its keys in any order."""
    for each in (form, *form.kin):
        if not each.is_json:
            with suppress(ValueError):
                cursor = kind(text, position)
                return _read_spelt(cursor, each), cursor
    cursor = kind(text, position)
    value = cursor.value(JSON)
    return (value if isinstance(value, list) and value else [value]), cursor


def _read_spelt(cursor: Cursor, form: CallForm) -> list[Any]:
    before, between, after, closing = (any_of(form.closers).sub("", part) for part in (*form.parts, form.closing))

    def call() -> dict[str, Any]:
        cursor.expect(before)
        if not (name := cursor.match(rf"\s*({NAME})(?:{form.call_id})?")):
            raise ValueError("no name")
        cursor.expect(between)
        if not any(form.notation.braces):
            return {"name": name[1], "arguments": cursor.members(form.notation, after)}
        arguments = cursor.value(form.notation)
        cursor.end(after)
        return {"name": name[1], "arguments": arguments}

    cursor.expect(form.opening)
    # Without a closing, the next call has a marker of its own.
    calls = cursor.items(call, form.separator, closing) if closing else [call()]
    if not calls:
        raise ValueError("an empty list")
    return calls
