"""Which tokens each head of a sequence holds after an eviction, and at which positions."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kvchat_weights.arrays import Numpy

from .ragged import ranges

_STATE = "state "


@dataclass(frozen=True)
class Survivors:
    """What the latest eviction left. The tokens since then follow in order.

    An array of rows runs through the heads of one layer after another, and in each head from old to new.
    """

    length: int  # of the sequence at that time
    next_position: int  # of the token after those
    counts: Numpy  # how many rows each head has
    indices: Numpy  # for each row, its token's place in the text
    positions: Numpy  # and where RoPE has it now
    state: dict[str, Numpy] = field(default_factory=dict)  # and what score() has noted
    protected: int = 0  # so many first tokens stay in every head
    history: tuple[int, ...] = ()  # the lengths at earlier evictions and this one, if none undoes another's choice

    @classmethod
    def none(cls, heads: int, protected: int = 0) -> "Survivors":
        empty = np.empty(0, dtype=np.int32)
        return cls(0, 0, np.zeros(heads, dtype=np.int64), empty, empty, protected=protected)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Numpy]) -> "Survivors":
        """It copies them, since it outlives a file."""
        length, next_position = arrays["evicted at"].tolist()
        counts, indices, positions = (arrays[name].copy() for name in ("counts", "indices", "positions"))
        state = {name.removeprefix(_STATE): own.copy() for name, own in arrays.items() if name.startswith(_STATE)}
        history = tuple(arrays["history"].tolist())
        return cls(length, next_position, counts, indices, positions, state, int(arrays["protected"][0]), history)

    def as_arrays(self) -> dict[str, Numpy]:
        """Saved caches have these names."""
        return {
            "evicted at": np.array([self.length, self.next_position], dtype=np.int64),
            "counts": self.counts,
            "indices": self.indices,
            "positions": self.positions,
            "protected": np.array([self.protected], dtype=np.int64),
            "history": np.array(self.history, dtype=np.int64),
        } | {_STATE + name: own for name, own in self.state.items()}

    @cached_property
    def forgotten(self) -> int:
        """The mean over the heads, rounded up."""
        return self.length - len(self.indices) // len(self.counts)

    @cached_property
    def first_slot_index(self) -> int:
        """The rows that every head has count as the tokens from this one on."""
        return self.length - int(self.counts.min())

    def places(self) -> tuple[Numpy, Numpy]:
        """Each row's head, and its number there."""
        return ranges(0, self.counts)

    def of_head(self, head: int) -> slice:
        stop = int(self.counts[: head + 1].sum())
        return slice(stop - int(self.counts[head]), stop)

    def only(self, stays: Numpy) -> "Survivors":
        heads, _ = self.places()
        return replace(
            self,
            counts=np.bincount(heads[stays], minlength=len(self.counts)),
            indices=self.indices[stays],
            positions=self.positions[stays],
            state={name: own[stays] for name, own in self.state.items()},
        )

    def extended_to(self, length: int) -> "Survivors":
        """With the tokens that have come since."""
        added = length - self.length
        heads, rows = ranges(0, self.counts + added)
        since = rows - self.counts[heads]

        def joined(old: Numpy, new: Numpy) -> Numpy:
            both = new.astype(old.dtype)
            both[since < 0] = old
            return both

        return replace(
            self,
            length=length,
            next_position=self.next_position + added,
            counts=self.counts + added,
            indices=joined(self.indices, self.length + since),
            positions=joined(self.positions, self.next_position + since),
            state={name: joined(own, np.zeros(len(since))) for name, own in self.state.items()},
        )

    @property
    def unbroken_from(self) -> int:
        """Every head has all tokens from this one on, at consecutive positions."""
        heads, rows = self.places()
        back = self.counts[heads] - rows
        in_order = (self.indices == self.length - back) & (self.positions == self.next_position - back)
        breaks = back[~in_order | (rows < self.protected)]
        return self.length - int(breaks.min(initial=self.counts.min() + 1)) + 1

    def cut_to(self, length: int) -> "Survivors":
        """Without the tokens from this one on."""
        return replace(
            self.only(self.indices < length),
            length=length,
            next_position=self.next_position - (self.length - length),
            history=tuple(each for each in self.history if each <= length),
        )
