"""Reads values from a text that a grammar keeps well formed, and that is still being written."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .notations import JSON, Notation
from .values import Bare, Cursor, Item

_UNCERTAIN = 16  # characters at the end of an open string, which may be part of an escape or of its closing
_LONGEST_ESCAPE = len(r"\u0000")
_MAY_GROW = re.compile(r"[\w.+-]*\Z")
_NO_OTHER_VALUE = re.compile(r"\s*[^\s\d\[{-](?s:.){4}\s*\S")  # no number or container, and too long for a constant


class OpenCursor(Cursor):
    """A container or a string ends where the text does, with only what more text cannot change."""

    def end(self, text: str) -> None:
        if not self.take(text):
            self.position = len(self.text)

    def items(self, read: Callable[[], Item], comma: str, closing: str) -> list[Item]:
        items: list[Item] = []
        try:
            super().items(lambda: items.append(read()), comma, closing)
        except ValueError:
            self.position = len(self.text)
        return items

    def value(self, notation: Notation) -> Any:
        start = self.position
        try:
            value = super().value(notation)
        except ValueError:
            self.position = start
            return self._open_value(notation)
        if not isinstance(value, str | list | dict) and _MAY_GROW.match(self.text, self.position):
            raise ValueError("a number that may go on")
        return value

    def _open_value(self, notation: Notation) -> Any:
        if notation == JSON and self.take("["):
            return self.items(lambda: self.value(JSON), ",", "]")
        if notation == JSON and self.take("{"):
            return self.members(JSON, "}")
        text = self._closed_string(notation)
        certain = text[:-_UNCERTAIN]
        if isinstance(text, Bare) and not _NO_OTHER_VALUE.match(certain):
            raise ValueError("a bare value that may be no string")
        self.position = len(self.text)
        return certain

    def _closed_string(self, notation: Notation) -> str:
        """The rest of the text, as if the string's closing came next."""
        for cut in range(_LONGEST_ESCAPE):
            for quoting in notation.strings:
                with suppress(ValueError):
                    text = Cursor(self.text[: len(self.text) - cut] + quoting.closing, self.position).value(notation)
                    if isinstance(text, str):
                        return text
        raise ValueError("no string")
