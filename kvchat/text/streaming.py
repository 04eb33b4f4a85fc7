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


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Returns what can no longer be part of a stop string."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [text.index(stop) for stop in self._stops if stop in text]
        if found:
            self.stopped = True
            self._held = ""
            return text[: min(found)]
        # Hold back the longest ending that could still become a stop string.
        starts = range(max(len(text) - self._longest, 0), len(text) + 1)
        cut = next(start for start in starts if self._may_become_a_stop(text[start:]))
        self._held = text[cut:]
        return text[:cut]

    def _may_become_a_stop(self, text: str) -> bool:
        return not text or any(stop.startswith(text) for stop in self._stops)

    def flush(self) -> str:
        text = self._held
        self._held = ""
        return text
