"""The runner of a strategy that evicts: it makes room before a pass, and computes again what a truncation needs."""

from dataclasses import replace
from typing import Protocol, cast

import numpy as np

from kvchat.core.plan import Observed, Plan
from kvchat_weights.arrays import Array

from .runner import Hooks, PendingTokens, Runner
from .sequence import Sequence, Span


class ForgettingHooks(Hooks, Protocol):
    capacity: int
    evicted_at_once: int

    @property
    def observed_queries(self) -> int: ...
    def evict(self, sequence: Sequence) -> None: ...


class ForgettingRunner(Runner):
    @property
    def _forgetting(self) -> ForgettingHooks:
        return cast(ForgettingHooks, self._strategy)

    def room_in_one_pass(self, sequence: Sequence) -> int:
        free = self._forgetting.capacity - sequence.held
        return min(self.chunk, free or self._forgetting.evicted_at_once)

    def truncate(self, sequence: Sequence, length: int) -> None:
        with self._lock:
            if 0 < length < sequence.earliest_truncation:
                tokens = sequence.tokens[:length]
                super().truncate(sequence, 0)
                self.prefill([sequence], [tokens])
            else:
                super().truncate(sequence, length)

    def _run(self, spans: list[Span], pending: PendingTokens | None = None) -> Array:
        for span in spans:
            if span.sequence.held == self._forgetting.capacity:
                self._forgetting.evict(span.sequence)
        return super()._run(spans, pending)

    def _compute(self, spans: list[Span], plan: Plan) -> Array:
        """Keeps the queries of the tokens that go into a slab's last slots."""
        count = self._forgetting.observed_queries
        first_observed = self._forgetting.capacity - count
        slots = [(span.sequence, span.sequence.held + offset) for span in spans for offset in range(len(span.tokens))]
        rows = [row for row, (_, slot) in enumerate(slots) if slot >= first_observed]
        if not rows:
            return self.forward(plan)
        config = self._strategy.model.config
        width = config.heads * config.head_dim
        observed = Observed(rows, np.empty((config.layers, len(rows), width), dtype=np.float32))
        logits = self.forward(replace(plan, observed=observed))
        for row, queries in zip(rows, observed.queries.swapaxes(0, 1)):
            sequence, slot = slots[row]
            if sequence.queries is None:
                sequence.queries = np.zeros((config.layers, count, width), dtype=np.float32)
            sequence.queries[:, slot - first_observed] = queries
        return logits
