"""Reads and writes values in a notation. Where a text has none, reading raises ValueError."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from kvchat.core.strict_json import as_json

from .notations import CONSTANTS, JSON, Notation, Quoting

Item = TypeVar("Item")

# Models write real tabs and line breaks inside strings, and what they mean is not in doubt.
DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_HEX = "[0-9a-fA-F]"
_SURROGATES = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_CODE = rf"x{_HEX}{{2}}|(?:u|U0000)(?![dD][89a-fA-F]){_HEX}{{4}}|U00(?:0[1-9a-fA-F]|10){_HEX}{{4}}"
# As in Python, any other backslash is itself.
_ESCAPE = re.compile(rf"({_SURROGATES})|\\(?:[\n\\'\"abfnrtv]|[0-3][0-7]{{2}}|[0-7]{{1,2}}|{_CODE})")


class Bare(str):
    """A value that has no quotes, and so may be a string or not."""

    @property
    def parsed(self) -> Any:
        """What it is if it is no string; failing that, its text."""
        constants = dict(CONSTANTS)
        with suppress(ValueError, RecursionError):
            value = constants[self.strip()] if self.strip() in constants else DECODER.decode(self)
            as_json(value, "A value")  # raises for NaN
            if not isinstance(value, str):
                return value
        return str(self)


class Cursor:
    """A place in a text. White space may stand before anything but a bare value."""

    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position

    def match(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        found = re.compile(pattern).match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def skip_space(self) -> None:
        self.match(_SPACE)

    def take(self, text: str) -> bool:
        return bool(self.match("".join(rf"\s*{re.escape(word)}" for word in text.split())))

    def expect(self, text: str) -> None:
        if not self.take(text):
            raise ValueError(f"no {text}")

    def end(self, text: str) -> None:
        """As expect(), for what closes a call."""
        self.expect(text)

    def items(self, read: Callable[[], Item], comma: str, closing: str) -> list[Item]:
        items: list[Item] = []
        while not self.take(closing):
            if items:
                self.expect(comma)
                if self.take(closing):
                    break
            items.append(read())
        return items

    def value(self, notation: Notation) -> Any:
        if not notation.bare:
            self.skip_space()
        if notation != JSON:
            if (text := self._string(notation.strings)) is not None:
                return text
            if notation.bare:
                raise ValueError("a value without an end")
            if self.take("["):
                return self.items(lambda: self.value(notation.inner), ",", "]")
            if self.take(notation.braces[0]):
                return self.members(notation, notation.braces[1])
            for word, constant in notation.constants:
                if self.take(word):
                    return constant
        value, self.position = DECODER.raw_decode(self.text, self.position)
        return value

    def members(self, notation: Notation, closing: str) -> dict[str, Any]:
        def member() -> tuple[str, Any]:
            self.skip_space()
            if (key := self._string(notation.keys)) is None:
                raise ValueError("no key")
            self.expect(notation.colon)
            return key, self.value(notation.inner)

        return dict(self.items(member, notation.comma, closing))

    def _string(self, quotings: Sequence[Quoting]) -> str | None:
        for quoting in quotings:
            if found := self.match(_pattern(quoting)):
                text = _ESCAPE.sub(_unescaped, found[1]) if quoting.escapes else found[1]
                return Bare(text) if quoting.is_bare else text
        return None


def _pattern(quoting: Quoting) -> str:
    opening, padding, closing = map(re.escape, (quoting.opening, quoting.padding, quoting.closing))
    return f"{opening}({quoting.inside or '(?s:.*?)'})(?:{padding})?{closing}"


def _unescaped(escape: re.Match[str]) -> str:
    return str(json.loads(f'"{escape[0]}"')) if escape[1] else escape[0].encode().decode("unicode_escape")


def can_spell(text: str, quoting: Quoting) -> bool:
    found = re.match(_pattern(quoting), _quoted(text, quoting))
    return bool(quoting.escapes or (found and found[1] == text))


def _quoted(text: str, quoting: Quoting) -> str:
    inside = json.dumps(text, ensure_ascii=False)[1:-1] if quoting.escapes else text
    return quoting.opening + inside + quoting.padding + quoting.closing


def spelt(value: Any, notation: Notation) -> str:
    if isinstance(value, str):
        return _quoted(value, notation.strings[0])
    if isinstance(value, Mapping):
        colon, comma = (sign and f"{sign} " for sign in (notation.colon, notation.comma))
        pairs = (_quoted(str(key), notation.keys[0]) + colon + spelt(value[key], notation.inner) for key in value)
        text = comma.join(pairs).join(notation.braces)
    elif isinstance(value, list | tuple):
        text = f"[{', '.join(spelt(each, notation.inner) for each in value)}]"
    else:
        text = next((word for word, constant in notation.constants if constant is value), json.dumps(value))
    return _quoted(text, notation.bare) if notation.bare else text
