"""Finds where an escape could only spell the one plain character that may come next.

A model that is led to a key which it did not have in mind often likes a backslash better than the next letter.
"""

from collections.abc import Callable, Sequence

from llguidance import LLMatcher

from .mask import Mask

_NEEDED = (rb"\"", rb"\'", rb"\\", rb"\u000", rb"\u001")  # how characters begin that have no plain spelling


class Escapes:
    def __init__(self, tokens: Sequence[bytes], tokenize: Callable[[bytes], list[int]]) -> None:
        single = {data: token for token, data in enumerate(tokens) if len(data) == 1}
        self._backslash = single.pop(b"\\", None)
        # Sets of tokens, as the bits of a number.
        self._others = sum(1 << token for token in single.values())
        self._plain = sum(1 << token for data, token in single.items() if data.isascii() and data != b'"')
        self._openers = [token for token, data in enumerate(tokens) if data == b"\\" or data.startswith(rb"\u")]
        self._escape = tokenize(rb"\u00")
        self._needed = list(map(tokenize, _NEEDED))

    def needless(self, allowed: Mask, matcher: LLMatcher) -> Sequence[int]:
        """The tokens that begin an escape, if avoiding them cannot change the value."""
        if self._backslash is None or not allowed[self._backslash]:
            return ()
        ways = int.from_bytes(allowed.bits[: self._others.bit_length() // 8 + 1], "little") & self._others
        if ways.bit_count() != 1 or not ways & self._plain:
            return ()
        if matcher.validate_tokens(self._escape) < len(self._escape):  # in a bare string, a backslash is itself
            return ()
        if any(matcher.validate_tokens(ids) == len(ids) for ids in self._needed):
            return ()
        return self._openers
