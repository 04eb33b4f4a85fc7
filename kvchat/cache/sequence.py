"""A text in the cache, and its part in one pass."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvchat_weights.arrays import Numpy

from .survivors import Survivors

_COMPARED_AT_ONCE = 512  # comparing slices is far quicker than a loop over tokens


@dataclass(eq=False)
class Sequence:
    """One text in the cache. Only its strategy changes it."""

    seat: int  # unique among open sequences, and below max_batch
    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # how many tokens have ever gone through the model for it
    salt: str | None = field(default=None, repr=False)  # only sequences with one salt share. Set it while empty
    # These three matter only to a strategy that evicts.
    protected: int = 0  # how many first tokens are a system prompt. Set it before the first eviction
    survivors: Survivors | None = field(default=None, repr=False)
    queries: Numpy | None = field(default=None, repr=False)  # [layers, its slab's last slots, heads * head_dim]

    def __len__(self) -> int:
        return len(self.tokens)

    def __bool__(self) -> bool:
        """An empty sequence is true too, so that `if sequence` tests only for None."""
        return True

    @property
    def forgotten(self) -> int:
        """How many tokens each head has evicted."""
        return self.survivors.length - self.survivors.slots if self.survivors else 0

    @property
    def held(self) -> int:
        """How many slots it fills."""
        return len(self) - self.forgotten

    @property
    def earliest_truncation(self) -> int:
        """The length at the latest eviction. Truncating below it, except to 0, computes the text again."""
        return self.survivors.length if self.survivors else 0


def reusable(sequence: Sequence, tokens: list[int], loosely: bool = False) -> int:
    """How many of a text's first tokens the sequence can give without computing any.

    With `loosely`, the match may end before the latest eviction, if every head holds all tokens from there on.
    What that eviction dropped stays forgotten.
    """
    shared = common_prefix(sequence.tokens, tokens)
    return shared if can_rewind(sequence, shared, loosely) else 0


def can_rewind(sequence: Sequence, length: int, loosely: bool = False) -> bool:
    survivors = sequence.survivors
    return not survivors or length >= survivors.length or (loosely and length >= survivors.unbroken_from)


def common_prefix(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    for start in range(0, shorter, _COMPARED_AT_ONCE):
        stop = min(start + _COMPARED_AT_ONCE, shorter)
        if first[start:stop] != second[start:stop]:
            return next(index for index in range(start, stop) if first[index] != second[index])
    return shorter


class Span(NamedTuple):
    """One sequence's part of a pass: its tokens from `start` to `stop`."""

    sequence: Sequence
    start: int
    tokens: list[int]
    outputs: int = 0  # logits are wanted for this many of the last tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def positions(self) -> range:
        """For RoPE. They are the tokens' places in the text, unless an eviction has moved them."""
        survivors = self.sequence.survivors
        shift = survivors.next_position - survivors.length if survivors else 0
        return range(self.start + shift, self.stop + shift)


@dataclass(frozen=True)
class Usage:
    """Bytes."""

    reserved: int  # set aside for the open sequences
    used: int  # holding tokens; shared ones count once
    read: int  # by attention, in one step of each
    kept: int = 0  # besides `reserved`: set aside for finished texts, in case a prompt begins alike
