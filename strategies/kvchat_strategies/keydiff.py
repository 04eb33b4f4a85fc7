"""KeyDiff (Park et al., 2025): keep the keys that are least like the others.

Most keys of a head point much the same way, and its queries point away from there. So the keys that
stand out are the ones that get attention. Finding them needs no query, which suits a chat: what will be
asked is not yet known.

Comparing each key with the mean of all stands in for comparing every pair.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kvchat.plugin import ForgettingStrategy, Held

__all__ = ["KeyDiff"]


@dataclass(eq=False)
class KeyDiff(ForgettingStrategy):
    """Forgets the tokens whose keys are most like the average."""

    name = "keydiff"
    places_by_position = True

    def score(self, held: Held) -> Any:
        lengths = np.linalg.norm(held.keys, axis=2, keepdims=True)
        directions = held.keys / lengths.clip(min=1e-30)  # [heads, slots, head_dim]
        anchor = directions.mean(axis=1, keepdims=True)
        similarity = (directions * anchor).sum(axis=2)  # a cosine, times a length that all in a head share
        return -similarity
