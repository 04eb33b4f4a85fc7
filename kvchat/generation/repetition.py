"""Follows a growing text, and foresees that its end goes on as it did the last time."""

from itertools import count, cycle, islice

KEY = 2  # how many last tokens must have occurred before
LONG_MATCH = 32  # matches of at least this many tokens count as one kind
MEMORY = 0.9  # how much an outcome weighs against the next one of its kind


class Repetition:
    """Each new token scores what was foreseen for it, so the chances are known even while no guess is checked."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens  # its owner appends to it
        self._seen = len(tokens)
        keys = zip(*(tokens[shift:-1] for shift in range(KEY)))
        self._after: dict[tuple[int, ...], int] = dict(zip(keys, count(KEY)))  # where each key was last followed
        self._source = 0  # where the foreseen token stands
        self._matched = 0  # how many tokens before it equal the last ones. 0: nothing is foreseen
        self._chances = [0, 0, 0.2, 0.4, 0.6, 0.8, 0.9]  # that it comes, by kind of match. From real replies
        self._find_source()

    def foresee(self, most: int) -> list[tuple[int, float]]:
        """The next tokens, each with its chance if those before it come."""
        while self._seen < len(self.tokens):
            self._read_token()
        if not self._matched:
            return []
        tokens = islice(cycle(self.tokens[self._source : self._source + most]), most)  # a short loop goes round again
        return [(token, self._chances[_kind(matched)]) for matched, token in enumerate(tokens, start=self._matched)]

    def _read_token(self) -> None:
        was_foreseen = False
        if self._matched:
            was_foreseen = self.tokens[self._seen] == self.tokens[self._source]
            kind = _kind(self._matched)
            self._chances[kind] = MEMORY * self._chances[kind] + (1 - MEMORY) * was_foreseen
        self._after[self._key()] = self._seen
        self._seen += 1
        if was_foreseen:
            self._source += 1
            self._matched += 1
        else:
            self._find_source()

    def _key(self) -> tuple[int, ...]:
        return tuple(self.tokens[max(self._seen - KEY, 0) : self._seen])

    def _find_source(self) -> None:
        self._source = self._after.get(self._key(), 0)
        self._matched = 0
        for back in range(1, min(self._source, LONG_MATCH) + 1):
            if self.tokens[self._source - back] != self.tokens[self._seen - back]:
                break
            self._matched = back


def _kind(matched: int) -> int:
    """Matches are alike if their lengths are within a factor of two."""
    return min(matched, LONG_MATCH).bit_length()
