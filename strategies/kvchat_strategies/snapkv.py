"""SnapKV (Li et al., 2024): keep what the last few tokens attended to.

A head tends to go on looking where it has just looked. So the last `window` queries vote, each with
its attention weights. A token then takes the best vote in its neighbourhood, which keeps phrases whole.

The paper votes once, at the end of a prompt. Here there is a vote whenever the cache is full.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvchat.plugin import ForgettingStrategy, Held, UsageError, require_at_least

__all__ = ["SnapKV"]


@dataclass(eq=False)
class SnapKV(ForgettingStrategy):
    """Forgets the tokens that the latest ones paid least attention to."""

    name = "snapkv"
    places_by_position = True
    window: int | None = None  # None: 32, or the block if that is smaller
    pool: int = 7  # the width of a neighbourhood

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least("window", self.window, 1)
        if not 0 < self.pool < 100 or self.pool % 2 == 0:
            raise UsageError(f"pool must be an odd number from 1 to 99; got {self.pool}.")

    @property
    def observed_queries(self) -> int:
        return self.window or min(32, self.evicted_at_once)

    def score(self, held: Held) -> Any:
        _, _, window, head_dim = held.queries.shape
        keys = held.keys[:, None].swapaxes(2, 3)
        weights = held.queries @ keys / math.sqrt(head_dim)  # [KV heads, query heads of each, window, slots]
        weights[..., -window:] += np.triu(np.full((window, window), -np.inf), 1)  # a query sees no later key
        weights = np.exp(weights - weights.max(axis=3, keepdims=True))
        weights /= weights.sum(axis=3, keepdims=True)

        votes = weights[..., :-window].sum(axis=(1, 2))  # [KV heads, slots before the window]
        padded = np.pad(votes, ((0, 0), (self.pool // 2, self.pool // 2)))
        pooled = sliding_window_view(padded, self.pool, axis=1).max(axis=2)
        return np.pad(pooled, ((0, 0), (0, window)), constant_values=np.inf)  # the voters stay
