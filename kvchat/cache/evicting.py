"""What all strategies that evict by a score share: rows in a RaggedCache, scoring them, and saving them.

A head's survivors close up, so a row's number says nothing of its token. Attention does not mind: keys carry their
rotation, and all survivors precede the new tokens. A subclass says when to evict, and among which rows.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from kvchat.core.errors import blaming
from kvchat.core.plan import PagedView
from kvchat.system.interrupts import interruptible
from kvchat_weights.arrays import Array, Numpy

from . import snapshot
from .drawing import draw_budgets, draw_held
from .held import Held
from .ragged import RaggedCache, pieces, ranges
from .ranking import MAX_SCORE, best_rows
from .sequence import Sequence, Span
from .strategy import Strategy
from .survivors import Survivors


@dataclass(eq=False)
class EvictingStrategy(Strategy):
    evicts = True
    shared: bool = field(default=False, kw_only=True)  # whether heads compete for one budget

    @abstractmethod
    def score(self, held: Held) -> Array:
        """[KV heads, slots], or [slots] for all alike. The lowest go; of equals, the oldest."""

    def layer_share(self, layer: int) -> float:
        """Layers keep rows in proportion to this. If it differs, `shared` heads compete only within a layer."""
        return 1

    # Sizes.

    @property
    @abstractmethod
    def _span(self) -> int:
        """The most rows that all heads of a sequence have at once."""

    def _allocate_cache(self, slots: int) -> RaggedCache:
        """`slots` counts the rows of a mean head."""
        group = replace(self.cache_group, is_pool=True)
        page_size = self.model.backend.page_size(self.kv_dtype)
        pages = group.slots_per_token * (math.ceil(slots / page_size) + self.max_batch)  # a head's last is not full
        self._pool_slots = slots
        self._layer_shares = self._checked_shares()
        self._survivors: dict[int, Survivors] = {}  # by seat
        pool = self.model.allocate(group, pages * page_size)
        self._ragged = RaggedCache(self.cache_group, pool, page_size, self.max_batch, self._span)
        return self._ragged

    def _checked_shares(self) -> Numpy:
        with blaming(self, "layer_share"):
            shares = np.array([float(self.layer_share(layer)) for layer in self.cache_group.layers])
            if not (np.isfinite(shares) & (shares > 0)).all():
                raise ValueError(f"it must return a number above 0, not {shares.min()}")
        return shares

    @property
    def max_kept_slots(self) -> int:
        return self._pool_slots

    @property
    def approximate(self) -> bool:
        return True

    def is_exact(self, sequence: Sequence) -> bool:
        return not sequence.forgotten and not self.row_format

    @property
    def suits_drafts(self) -> bool:
        return True

    # Where tokens are.

    def survivors(self, sequence: Sequence) -> Survivors | None:
        """What the sequence's latest eviction left in this group."""
        return self._survivors.get(sequence.seat)

    def _set_survivors(self, sequence: Sequence, survivors: Survivors | None) -> None:
        self._survivors.pop(sequence.seat, None)
        if survivors:
            self._survivors[sequence.seat] = survivors
        own = survivors or Survivors.none(self._ragged.heads)
        self._ragged.surplus[sequence.seat] = own.counts - own.counts.min()
        sequence.earliest_truncation = own.length
        sequence.forgotten = own.forgotten
        sequence.position_shift = own.next_position - own.length

    def _survivors_at(self, sequence: Sequence, length: int) -> Survivors | None:
        """What it would have if it went back to this length."""
        survivors = self.survivors(sequence) if length else None
        return survivors.cut_to(length) if survivors and length < survivors.length else survivors

    def _all_held(self, sequence: Sequence) -> Survivors:
        survivors = self.survivors(sequence) or Survivors.none(self._ragged.heads, self._pinned(sequence.protected))
        return survivors.extended_to(len(sequence))

    @abstractmethod
    def _pinned(self, protected: int) -> int:
        """How many first tokens stay, given a system prompt of this length."""

    def first_held(self, sequence: Sequence) -> int:
        survivors = self.survivors(sequence)
        return survivors.first_slot_index if survivors else 0

    def first_slot(self, sequence: Sequence) -> int:
        return sequence.seat * self._ragged.span

    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]:
        shift = self.first_slot(sequence) - self.first_held(sequence)
        return [range(start + shift, stop + shift)]

    def _lengths(self, sequence: Sequence, length: int) -> Numpy:
        """Of its heads, when the text has this length."""
        lengths: Numpy = self._ragged.surplus[sequence.seat] + (length - self.first_held(sequence))
        return lengths

    def reserve(self, span: Span) -> None:
        self._ragged.resize(span.sequence.seat, self._lengths(span.sequence, span.stop))

    def select(self, spans: list[Span], window: int | None) -> PagedView:
        """A seat's slots are one page. With them, attention reads the older rows that only some heads have."""
        seats = np.array([[span.sequence.seat] for span in spans], dtype=np.int32)
        lengths = np.array([span.stop - self.first_held(span.sequence) for span in spans], dtype=np.int32)
        return PagedView(self._ragged.span, seats, lengths, [len(span.tokens) for span in spans], window)

    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        if self.survivors(sequence):
            self._set_survivors(sequence, self._survivors_at(sequence, start))
        self._ragged.resize(sequence.seat, self._lengths(sequence, start))

    def share(self, parent: Sequence, child: Sequence) -> None:
        self._share_first(parent, child, len(parent))

    def _share_first(self, parent: Sequence, child: Sequence, length: int) -> None:
        self._set_survivors(child, self._survivors_at(parent, length))
        self._ragged.share(parent.seat, child.seat, self._lengths(child, length))

    # Reports.

    def _in_use(self) -> tuple[int, int]:
        return self._ragged.in_use({each.seat: self._lengths(each, len(each)) for each in self.sequences})

    def used_slots(self) -> float:
        return self._in_use()[1] / self._ragged.heads

    def draw(self, width: int) -> list[str]:
        lines = ["Text from left to right: █ held  ▓▒░ by fewer heads  · forgotten"]
        for sequence in self.sequences:
            held = self._all_held(sequence)
            counts = held.counts.reshape(len(self.cache_group.layers), -1)
            lines.append(f"sequence {sequence.seat} holds {sequence.held:,} of {len(sequence):,} tokens")
            lines += draw_held(held.indices, counts, len(sequence), width)
            lines += draw_budgets(counts, len(sequence))
        return lines

    # Saving. The rows that all heads have are saved as any others are.

    def export_state(self, sequence: Sequence) -> dict[str, Numpy]:
        survivors = self.survivors(sequence)
        if not survivors:
            return {}
        heads, rows = ranges(0, self._ragged.surplus[sequence.seat])
        stored = snapshot.blank_surplus(self.cache_group, len(rows))
        for piece in pieces(len(rows)):
            stored.fill(piece, self._ragged.take_rows(sequence.seat, heads[piece], rows[piece]), self.cache_group)
        return survivors.as_arrays() | stored.as_arrays()

    def import_state(self, sequence: Sequence, state: dict[str, Numpy]) -> None:
        self._set_survivors(sequence, Survivors.from_arrays(state))
        surplus = self._ragged.surplus[sequence.seat]
        self._ragged.resize(sequence.seat, surplus)
        heads, rows = ranges(0, surplus)
        for piece in pieces(len(rows)):
            content = snapshot.LayerRows.from_arrays(state).part(piece.start, piece.stop).content(self.cache_group)
            self._ragged.put_rows(sequence.seat, heads[piece], rows[piece], content)

    def state_bytes(self, sequence: Sequence) -> int:
        return int(self._ragged.surplus[sequence.seat].sum()) * self.cache_group.slot_bytes // self._ragged.heads

    # Evicting.

    def _score_rows(
        self, sequence: Sequence, held: Survivors, shown: Numpy, queries: Numpy, weights: Numpy
    ) -> tuple[Numpy, Survivors]:
        """Scores the newest `shown` rows of each head. Also returns `held` with the state that score() has left.

        `queries` is [layers, observed, heads * head_dim], and `weights` has a number for each row.
        """
        group = self.cache_group
        by_head = queries.reshape(*queries.shape[:2], group.kv_heads, group.heads // group.kv_heads, group.head_dim)
        by_head = by_head.transpose(0, 2, 3, 1, 4)
        scores = np.zeros(len(held.indices))
        state = defaultdict(partial(np.zeros, len(scores), np.float32), deepcopy(held.state))
        stops = held.counts.cumsum()
        for heads in self._alike(shown):
            back = np.arange(-shown[heads[0]], 0)
            own = stops[heads, None] + back
            layer, within = np.divmod(heads, group.kv_heads)
            read = partial(self._ragged.take_rows, sequence.seat, heads[:, None], held.counts[heads, None] + back)
            notes = defaultdict(partial(np.zeros, own.shape, np.float32), {name: state[name][own] for name in state})
            # score() gets copies, so it does no harm if it writes to them.
            number = list(group.layers)[layer[0]]
            given = Held(number, held.indices[own].astype(np.int64), by_head[layer, within], weights[own], notes, read)
            with blaming(self, "score"):
                scores[own] = _as_scores(interruptible(self.score, given), own.shape)
                for name, noted in notes.items():
                    if np.shape(noted) != own.shape:
                        raise ValueError(f"held.state[{name!r}] has another shape than held.indices")
                    state[name][own] = noted
        return scores, replace(held, state=dict(state))

    def _alike(self, shown: Numpy) -> Iterator[Numpy]:
        """The heads that are scored together."""
        for heads in np.arange(len(shown)).reshape(-1, self.cache_group.kv_heads):
            if np.ptp(shown[heads]):
                yield from heads[:, None]
            elif shown[heads[0]]:
                yield heads

    def _best(self, worth: Numpy, indices: Numpy, counts: Numpy, count: int) -> Numpy:
        """Flags the rows that stay, of so many in each head."""
        by_layer = counts.reshape(len(self._layer_shares), -1)
        if not self.shared:
            return best_rows(worth, indices, counts, self._layer_shares.repeat(by_layer.shape[1]), count)
        if np.ptp(self._layer_shares):
            return best_rows(worth, indices, by_layer.sum(1), self._layer_shares, count)
        return best_rows(worth, indices, counts.sum(keepdims=True), np.ones(1), count)


def _as_scores(given: Array, shape: tuple[int, ...]) -> Numpy:
    scores = np.asarray(given, dtype=np.float64)
    if scores.shape[-1:] != shape[-1:]:
        raise ValueError(f"it must return {list(shape)} numbers, not {type(given).__name__} of {list(scores.shape)}")
    clipped: Numpy = np.nan_to_num(np.broadcast_to(scores, shape)).clip(-MAX_SCORE, MAX_SCORE)
    return clipped
