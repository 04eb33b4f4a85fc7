"""Read every key, but only the values that hold most of the attention, as Twilight does (Lin et al., 2025).

The unread rows keep their weight and give it to the mean value, as in SparQ (Ribar et al., 2023).
"""

import math
from collections import abc
from dataclasses import dataclass

import numpy as np

from kvchat.plugin import Candidates, SelectiveView, Sequence, Span, UsageError, View
from kvchat_strategies.paged import Paged


@dataclass(eq=False)
class Selective(Paged):
    """While it decodes, it reads the values that hold a share of each head's attention."""

    mass: float = 0.95
    _is_decoding = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.mass <= 1:
            raise UsageError(f"mass must be above 0 and at most 1; got {self.mass}.")

    @property
    def approximate(self) -> bool:
        return self.mass < 1

    def arrange(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None:
        self._is_decoding = decoding

    def select(self, spans: list[Span], window: int | None) -> View:
        view = super().select(spans, window)
        is_selective = self._is_decoding and self.approximate
        return SelectiveView(view, self.choose, mean_for_unread=True) if is_selective else view

    def choose(self, candidates: Candidates) -> np.ndarray:
        _, queries, keys = candidates
        scores = queries @ keys.swapaxes(1, 2) / math.sqrt(keys.shape[2])
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))  # [KV heads, query heads of each, rows]
        ascending = np.sort(weights, axis=2)
        lighter = ascending.cumsum(axis=2)
        unread = (lighter[..., :-1] <= (1 - self.mass) * lighter[..., -1:]).sum(axis=2, keepdims=True)
        return (weights >= np.take_along_axis(ascending, unread, axis=2)).any(axis=1)
