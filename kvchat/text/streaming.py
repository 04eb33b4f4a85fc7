"""Text as tokens arrive: whole characters only, and never a part of a stop string."""

from collections.abc import Sequence

from .tokenizer import Tokenizer


class StreamDecoder:
    """What it returns adds up to decoding all at once, at a cost that does not grow.

    How a token decodes depends on its neighbours (a leading space, half an emoji), so each is
    decoded after the text before it, and held back while it may still change.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._settled = [token for token in before if token not in tokenizer.special][-8:]
        while self._settled and tokenizer.decode(self._settled).startswith("\ufffd"):
            del self._settled[0]  # the cut fell inside a character
        self._held: list[int] = []

    def push(self, token: int) -> str:
        if token in self._tokenizer.special or not self._tokenizer.knows(token):
            return ""
        self._held.append(token)
        if self._tokenizer.may_change(token) or (text := self._held_text()).endswith("\ufffd"):
            return ""
        # A lone space decodes to nothing, and so cannot show what follows it.
        self._settled = self._held if text.strip() or self._tokenizer.decode(self._held) else self._settled + self._held
        self._held = []
        return text

    def flush(self) -> str:
        """At the end of the reply."""
        return self._held_text()

    def _held_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._settled + self._held)[len(decode(self._settled)) :]


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Returns what can no longer be part of a stop string."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(found)
        partial_starts = (len(text) - n for stop in self._stops for n in range(1, len(stop)) if text.endswith(stop[:n]))
        cut = min(found or partial_starts, default=len(text))
        self._held = "" if found else text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text = self._held
        self._held = ""
        return text
