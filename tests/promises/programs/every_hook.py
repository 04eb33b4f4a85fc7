"""Strategies that use all that the manual of commit 40673a5 offers to plugins. Do not adapt them to later changes."""

from dataclasses import dataclass

import numpy as np
import torch

from kvchat.plugin import (
    BlockMaskView,
    BlockRow,
    ForgettingStrategy,
    MaskView,
    NumpyBlockMask,
    SlabStrategy,
    Strategy,
    as_block_lists,
    evaluate,
    on_tensors,
)

called = set()


@dataclass(eq=False)
class EveryHook(Strategy):
    """Gives each sequence a slab, and adopts tokens by copying them from another's."""

    places_by_position = True

    def set_up(self):
        called.add("set_up")
        return self.max_batch * self.context

    def _first(self, sequence):
        return sequence.seat * self.context

    def extents(self, sequence, start, stop):
        called.add("extents")
        return [range(self._first(sequence) + start, self._first(sequence) + stop)]

    def select(self, spans, window):
        called.add("select")
        queries = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        assert len(queries) <= 7 or len(spans) > 1
        distances = queries[:, None] - np.arange(self.context)
        mask = (distances >= 0) & (distances < (window or self.context))
        return MaskView(
            slabs=[span.sequence.seat for span in spans], counts=[len(span.tokens) for span in spans], mask=mask
        )

    def release(self, sequence, start, stop):
        called.add("release")
        self.cache.clear(self._first(sequence) + start, self._first(sequence) + stop)
        assert start == stop or self.cache.is_finite(self._first(sequence) + start, self._first(sequence) + stop)

    def share(self, parent, child):
        called.add("share")
        rows = self.cache.read(self._first(parent), self._first(parent) + len(parent))
        assert isinstance(rows, torch.Tensor)
        self.cache.write(self._first(child), rows)

    def reserved_slots(self):
        called.add("reserved_slots")
        return len(self.sequences) * self.context

    def arrange(self, sequences, decoding):
        called.add("arrange")

    def reserve(self, span):
        called.add("reserve")
        assert len(span.tokens) == span.stop - span.start

    def committed(self, span):
        called.add("committed")
        assert span.sequence.tokens[span.start : span.stop] == list(span.tokens)

    def adopt(self, sequence, tokens):
        called.add("adopt")
        wanted = [*sequence.tokens, *tokens]
        for other in self.sequences:
            if tokens and other.tokens[: len(wanted)] == wanted:
                self.cache.copy(self._first(other) + len(sequence), self._first(sequence) + len(sequence), len(tokens))
                return len(tokens)
        return 0

    def forget(self):
        super().forget()
        called.add("forget")

    @property
    def joint_prefix(self):
        called.add("joint_prefix")
        return 0

    @property
    def approximate(self):
        called.add("approximate")
        return False

    @property
    def max_pass_tokens(self):
        called.add("max_pass_tokens")
        return 7

    def draw(self, width):
        return ["drawn by EveryHook"]


@dataclass(eq=False)
class OneBlock(SlabStrategy):
    """To attention, a slab is one block of a BlockMask."""

    def select(self, spans, window):
        return BlockMaskView(rows=[BlockRow(span.sequence.seat, self._mask(span, window)) for span in spans])

    def _mask(self, span, window):
        start, reach = span.start, window or self.context

        @on_tensors
        def mask_mod(batch, head, query, key):
            return torch.logical_and(key <= query + start, key > query + start - reach)

        visible = evaluate(mask_mod, 1, np.arange(len(span.tokens)), np.arange(self.context))
        partial = visible.any().reshape(1, 1, 1, 1)
        return NumpyBlockMask(
            *as_block_lists(partial),
            *as_block_lists(~partial),
            BLOCK_SIZE=(self.context, self.context),
            mask_mod=mask_mod,
            seq_lengths=(len(span.tokens), self.context),
        )


@dataclass(eq=False)
class EveryForgettingHook(ForgettingStrategy):
    """Keeps what the last queries attend to, and numbers the survivors from 0."""

    @property
    def observed_queries(self):
        return min(2, self.evicted_at_once)

    @property
    def reach(self):
        called.add("reach")
        return 4 * self.capacity

    def score(self, held):
        called.add("score")
        assert held.keys.shape == held.values.shape and held.indices.shape == held.keys.shape[:2]
        assert held.queries.shape[2] == self.observed_queries and held.layer >= 0
        return np.einsum("hgqd,hsd->hs", held.queries, held.keys).round(1)

    def reposition(self, indices, protected, length):
        called.add("reposition")
        return np.broadcast_to(np.arange(indices.shape[2]), indices.shape), indices.shape[2]


@dataclass(eq=False)
class Biased(EveryHook):
    """Overrides the calls themselves: a prompt is followed by token 70, and every other token by 71."""

    def prefill(self, sequences, tokens):
        return super().prefill(sequences, tokens).index_fill(-1, torch.tensor([70]), 1000)

    def step(self, sequences, tokens):
        return super().step(sequences, tokens).index_fill(-1, torch.tensor([71]), 1000)
