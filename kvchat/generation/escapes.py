"""Finds where an escape could only spell the one plain character that may come next.

A model that is led to a key which it did not have in mind often likes a backslash better than the next letter.
"""

from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher

from .sampling import Mask

_NEEDED = (rb"\"", rb"\\", rb"\u000", rb"\u001")  # how characters begin that have no plain spelling


class Escapes:
    def __init__(self, tokens: Sequence[bytes], tokenize: Callable[[bytes], list[int]]) -> None:
        single = {data: token for token, data in enumerate(tokens) if len(data) == 1}
        self._backslash = single.pop(b"\\", None)
        self._others = np.array(list(single.values()), dtype=np.intp)
        self._is_ascii = np.array([data.isascii() and data != b'"' for data in single])
        self._openers = [token for token, data in enumerate(tokens) if data == b"\\" or data.startswith(rb"\u")]
        self._needed = list(map(tokenize, _NEEDED))

    def needless(self, allowed: Mask, matcher: LLMatcher) -> Sequence[int]:
        """The tokens that begin an escape, if avoiding them cannot change the value."""
        if self._backslash is None or not allowed[self._backslash]:
            return ()
        (ways,) = allowed[self._others].nonzero()
        if len(ways) != 1 or not self._is_ascii[ways[0]]:
            return ()
        if any(matcher.validate_tokens(ids) == len(ids) for ids in self._needed):
            return ()
        return self._openers
