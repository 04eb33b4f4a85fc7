"""Quest (Tang et al., 2024): keep every token, and read only the pages that could matter to the query.

A page's least and greatest key in each channel bound the score of any key in it. It shows a `SelectiveView`.
"""

from collections import abc
from dataclasses import dataclass

import numpy as np

from kvchat.plugin import Candidates, SelectiveView, Sequence, Span, View
from kvchat_strategies.paged import Paged


@dataclass(eq=False)
class Quest(Paged):
    """While it decodes, each head reads only its most promising pages."""

    approximate = True
    rows: int = 16  # of a page
    pages: int = 32  # how many are read, besides the newest
    _is_decoding = False

    def arrange(self, sequences: abc.Sequence[Sequence], decoding: bool) -> None:
        self._is_decoding = decoding

    def select(self, spans: list[Span], window: int | None) -> View:
        view = super().select(spans, window)
        return SelectiveView(view, self.choose) if self._is_decoding else view

    def choose(self, candidates: Candidates) -> np.ndarray:
        _, queries, keys = candidates
        starts = np.arange(0, keys.shape[1], self.rows)
        least = np.minimum.reduceat(keys, starts, axis=1).swapaxes(1, 2)
        greatest = np.maximum.reduceat(keys, starts, axis=1).swapaxes(1, 2)
        bounds = (queries.clip(min=0) @ greatest + queries.clip(max=0) @ least).max(axis=1)  # [KV heads, pages]
        bounds[:, -1] = np.inf
        ranks = (-bounds).argsort(axis=1).argsort(axis=1)
        return (ranks <= self.pages).repeat(self.rows, axis=1)[:, : keys.shape[1]]
