"""H2O (Zhang et al., 2023): keep the heavy hitters, the tokens that have had the most attention so far.

It shows `held.state`, whose numbers follow their rows from one eviction to the next.
The sums begin a block before the first eviction, since kvchat keeps only that many queries.
"""

import math
from dataclasses import dataclass

import numpy as np

from kvchat.plugin import ForgettingStrategy, Held


@dataclass(eq=False)
class H2O(ForgettingStrategy):
    """Forgets the tokens that have had the least attention in all."""

    @property
    def observed_queries(self) -> int:
        return self.evicted_at_once  # all since the last eviction

    def score(self, held: Held) -> np.ndarray:
        _, _, count, head_dim = held.queries.shape
        scores = held.queries @ held.keys[:, None].swapaxes(2, 3) / math.sqrt(head_dim)
        scores[..., -count:] += np.triu(np.full((count, count), -np.inf), 1)  # a query sees no later key
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        weights /= weights.sum(axis=3, keepdims=True)  # [KV heads, query heads of each, queries, slots]
        held.state["attention"] += weights.sum(axis=(1, 2))
        return held.state["attention"]
