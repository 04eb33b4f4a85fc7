"""The checks for a RowFormat and a SelectiveView.

A tiny difference may tip a code or a choice. So plain torch attends to the rows and choices that the strategy had, and
checks on the way that those come from the right keys, values and queries.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvchat.backends.base import AnyBackend
from kvchat.backends.cache import CacheGroup
from kvchat.cache import snapshot
from kvchat.cache.placement import Placement
from kvchat.cache.sequence import Sequence, Span
from kvchat.cache.strategy import Strategy
from kvchat.core.plan import Candidates, SelectiveView, View
from kvchat_weights.arrays import Array, as_tensor

from .bench import Bench, Check, registering
from .replay import WholeTextOps

Place = tuple[int, tuple[int, ...]]  # a layer, and a text up to one of its tokens


class Choice(NamedTuple):
    shown: Candidates
    chosen: Tensor
    mean_for_unread: bool


@dataclass
class Record:
    rows: dict[Place, Tensor] = field(default_factory=dict)  # [key and value, KV heads, dim], as first stored
    choices: dict[Place, Choice] = field(default_factory=dict)


class AttentionBench(Bench):
    def __init__(self, strategy: Strategy, backend: AnyBackend) -> None:
        super().__init__(strategy, backend)
        self._record = Record()

    def attach(self, context: int = 160, max_batch: int = 4) -> Strategy:
        strategy = super().attach(context, max_batch)
        for group in strategy.cache_manager.placements:
            vars(group)["committed"] = partial(self._note_rows, group, group.committed)
            vars(group)["select"] = partial(self._select, group.select)
        return strategy

    def _note_rows(self, group: Placement, committed: Callable[[Span], None], span: Span) -> None:
        for layer, own in snapshot.read_rows(group, span.sequence, span.start, span.stop).items():
            for stop, row in enumerate(as_tensor(own.kv).float(), span.start + 1):
                self._record.rows.setdefault((layer, tuple(span.sequence.tokens[:stop])), row)
        committed(span)

    def _select(self, select: Callable[[list[Span], int | None], View], spans: list[Span], window: int | None) -> View:
        view = select(spans, window)
        if not isinstance(view, SelectiveView):
            return view
        texts = [
            (*span.sequence.tokens[: span.start], *span.tokens[: index + 1])
            for span in spans
            for index in range(len(span.tokens))
        ]
        calls: Counter[int] = Counter()

        def choose(shown: Candidates) -> Array:
            copy = Candidates(shown.layer, shown.queries.copy(), shown.keys.copy())
            chosen = view.choose(shown)
            choice = Choice(copy, torch.tensor(np.array(chosen)), view.mean_for_unread)
            self._record.choices[shown.layer, texts[calls[shown.layer]]] = choice
            calls[shown.layer] += 1
            return chosen

        return replace(view, choose=choose)

    def expected(self, sequence: Sequence, outputs: int) -> Tensor:
        groups = [each.cache_group for each in self.strategy.cache_manager.placements]
        return self.reference.forward(_Recorded(sequence.tokens, groups, self._record, self.tolerance))[-outputs:]


class _Recorded(WholeTextOps):
    def __init__(self, tokens: list[int], groups: list[CacheGroup], record: Record, tolerance: float) -> None:
        super().__init__(tokens, groups)
        self._texts = [tuple(tokens[: index + 1]) for index in range(len(tokens))]
        self._groups = groups
        self._record = record
        self._tolerance = tolerance

    def attend(self, q: Tensor, layer: int, sinks: Tensor | None = None) -> Tensor:
        assert sinks is None
        queries, *computed = self.heads(q, layer)
        stored = torch.stack([self._record.rows[layer, text] for text in self._texts], dim=2)
        self._check_rows(torch.stack(computed), stored, layer)
        window = self.places[layer].window or len(q)
        attended = []
        for index, text in enumerate(self._texts):
            keys, values = stored[:, :, max(index + 1 - window, 0) : index + 1]
            choice = self._record.choices.get((layer, text))
            attended.append(self._attend_once(queries[:, :, index], keys, values, choice))
        return torch.stack(attended).flatten(1)

    def _check_rows(self, computed: Tensor, stored: Tensor, layer: int) -> None:
        """Each must be about as near to the true row as the format gets it."""
        computed, stored = (each.movedim(0, 2).flatten(0, 1) for each in (computed, stored))  # [rows, 2, dim]
        allowed = torch.tensor(self._tolerance * computed.shape[2])
        if row_format := self._groups[self.places[layer].cache].row_format:
            decoded = row_format.decode(row_format.encode(computed.numpy().copy()), computed.shape[2])
            allowed = allowed + 2 * (torch.tensor(decoded) - computed).norm(dim=2)
        assert ((stored - computed).norm(dim=2) <= allowed).all(), "a stored row is not that of its token"

    def _attend_once(self, query: Tensor, keys: Tensor, values: Tensor, choice: Choice | None) -> Tensor:
        weights: Tensor = (query @ keys.mT * keys.shape[2] ** -0.5).softmax(-1)
        if choice is None:
            return weights @ values
        for shown, expected in ((choice.shown.queries, query), (choice.shown.keys, keys)):
            torch.testing.assert_close(torch.tensor(shown), expected, atol=self._tolerance, rtol=0)
        is_read = choice.chosen.expand(keys.shape[:2])
        if choice.mean_for_unread:
            return weights @ torch.where(is_read[..., None], values, values.mean(1, keepdim=True))
        weights = weights * is_read[:, None]
        return weights / weights.sum(-1, keepdim=True) @ values


ATTENTION_CHECKS: list[Check] = []
_check = registering(ATTENTION_CHECKS, AttentionBench)


@_check
def a_ragged_batch_reads_the_stored_and_chosen_rows(bench: AttentionBench) -> None:
    strategy = bench.attach()
    batch = [strategy.open() for _ in range(3)]
    bench.prefill(batch, [bench.tokens(count) for count in (2, 19, 70)])
    for count in (1, 3):
        bench.step(batch, count)


@_check
def forks_and_truncations_keep_their_rows(bench: AttentionBench) -> None:
    strategy = bench.attach()
    parent = bench.start(bench.tokens(37))
    child = strategy.fork(parent)
    strategy.truncate(child, 30)
    bench.step([parent, child], 2)


@_check
def saved_rows_come_back_as_they_were(bench: AttentionBench) -> None:
    saved = snapshot.take(bench.attach().cache_manager.placements, bench.start(bench.tokens(50)))
    restored = bench.attach().open()
    bench.strategy.cache_manager.restore(restored, saved)
    bench.step([restored])
