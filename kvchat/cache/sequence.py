"""A text in the cache, and its part in one pass."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Sequence:
    """One text in the cache. Only its strategy changes it."""

    seat: int  # unique among open sequences, and below max_batch
    tokens: list[int] = field(default_factory=list)
    computed: int = 0  # how many tokens have ever gone through the model for it

    def __len__(self) -> int:
        return len(self.tokens)

    def __bool__(self) -> bool:
        return True


def common_prefix(first: list[int], second: list[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:  # the usual case, and far quicker
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])


class Span(NamedTuple):
    """One sequence's part of a pass: the positions from `start` to `stop`."""

    sequence: Sequence
    start: int
    tokens: list[int]
    outputs: int = 0  # logits are wanted for this many of the last tokens

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Usage:
    """Bytes, over all open sequences."""

    reserved: int  # set aside for them
    used: int  # holding tokens; shared ones count once
    read: int  # by attention, in one step of each
