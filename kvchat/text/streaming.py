"""Text as tokens arrive: whole characters only, and never a part of a stop string."""

import codecs
from collections.abc import Sequence
from itertools import islice

from .tokenizer import Tokenizer


class StreamDecoder:
    """Each character comes as soon as its last byte has."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = True
        last_shown = list(islice(filter(tokenizer.shows, reversed(before)), 4))  # it may end inside a character
        for token in reversed(last_shown):
            self.push(token)

    def push(self, token: int) -> str:
        if not self._tokenizer.shows(token):
            return ""
        data = self._tokenizer.bytes_of(token, self._is_first)
        self._is_first = False
        return self._utf8.decode(data)

    @property
    def partial_character(self) -> bytes:
        return self._utf8.getstate()[0]

    def flush(self) -> str:
        """At the end of the text, where half a character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)


def decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    decoder = StreamDecoder(tokenizer)
    return "".join(map(decoder.push, ids)) + decoder.flush()


def before_markers(text: str, markers: Sequence[str], may_go_on: bool) -> int:
    """How much of the text comes before any marker, and before an ending that could still become one."""
    end = min((text.index(marker) for marker in markers if marker in text), default=len(text))
    longest = max(map(len, markers), default=0) if may_go_on else 0
    starts = range(max(len(text) - longest, 0), end)
    return next((start for start in starts if any(marker.startswith(text[start:]) for marker in markers)), end)


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found = ""  # the stop string that has come

    def push(self, text: str) -> str:
        """Returns what can no longer be part of a stop string."""
        if self.found:
            return ""
        text = self._held + text
        self.found = min((stop for stop in self._stops if stop in text), key=text.index, default="")
        cut = before_markers(text, self._stops, may_go_on=not self.found)
        self._held = "" if self.found else text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text = self._held
        self._held = ""
        return text
