"""Which tokens a sequence holds after an eviction, and at which positions."""

from dataclasses import dataclass, replace

import numpy as np

from kvchat_weights.arrays import Numpy


@dataclass(frozen=True)
class Survivors:
    """What the latest eviction left in the first slots. The tokens since then follow in order."""

    length: int  # of the sequence at that time
    next_position: int  # of the token after those
    indices: Numpy  # [layers, heads, slots]: each one's place in the text, ascending
    positions: Numpy  # likewise: where RoPE has it now
    # The protected first tokens as they were computed, [slots, layers, 2, heads, head_dim].
    # They move at every eviction. Starting from this copy each time, their rounding errors do not add up.
    originals: Numpy

    @classmethod
    def none(cls, layers: int, heads: int) -> "Survivors":
        empty = np.empty((layers, heads, 0), dtype=np.int64)
        return cls(0, 0, empty, empty, np.empty(0))

    @classmethod
    def from_arrays(cls, arrays: dict[str, Numpy]) -> "Survivors":
        length, next_position = arrays["evicted at"].tolist()
        # Copies, since they outlive a file.
        return cls(length, next_position, *(arrays[name].copy() for name in ("indices", "positions", "originals")))

    def as_arrays(self) -> dict[str, Numpy]:
        """Saved caches have these names."""
        evicted_at = np.array([self.length, self.next_position], dtype=np.int64)
        return {
            "evicted at": evicted_at,
            "indices": self.indices,
            "positions": self.positions,
            "originals": self.originals,
        }

    @property
    def forgotten(self) -> int:
        return self.length - self.slots

    @property
    def slots(self) -> int:
        return int(self.indices.shape[2])

    def extended_to(self, length: int) -> "Survivors":
        """With the tokens that have come since."""
        added = length - self.length
        counting = np.broadcast_to(np.arange(added), (*self.indices.shape[:2], added))
        return replace(
            self,
            length=length,
            next_position=self.next_position + added,
            indices=np.concatenate((self.indices, self.length + counting), axis=2),
            positions=np.concatenate((self.positions, self.next_position + counting), axis=2),
        )

    @property
    def unbroken_from(self) -> int:
        """Every head has all tokens from this one on, at consecutive positions."""
        back = np.arange(self.slots, 0, -1)
        in_order = (self.indices == self.length - back) & (self.positions == self.next_position - back)
        in_order[:, :, : len(self.originals)] = False
        return self.length - int(in_order.all(axis=(0, 1))[::-1].cumprod().sum())

    def cut_to(self, length: int) -> "Survivors":
        """Without the newest tokens. `length` must be at least `unbroken_from`."""
        removed = self.length - length
        return replace(
            self,
            length=length,
            next_position=self.next_position - removed,
            indices=self.indices[:, :, : self.slots - removed],
            positions=self.positions[:, :, : self.slots - removed],
        )
