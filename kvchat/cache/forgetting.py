"""The base of strategies that evict. A subclass says what each token is worth.

Every head of every layer holds as many tokens, in a slab of `budget` slots. When that is full, each head gathers its
best at the front, and `block` slots are free again. A slot then has different tokens in different heads. Attention
does not mind: keys carry their rotation, and all survivors precede the new tokens.

Evictions come after fixed numbers of tokens, so an answer does not depend on how a text was cut into passes.
"""

import logging
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from kvchat.backends.cache import CacheGroup
from kvchat.core.errors import ModelError, UsageError, concerning, require_at_least
from kvchat.core.naming import naming
from kvchat.core.plan import Observed, PagedView
from kvchat.system.interrupts import interruptible
from kvchat_weights import Config
from kvchat_weights.arrays import Array, Numpy, as_numpy

from .drawing import draw_held
from .held import Held
from .sequence import Sequence, Span
from .strategy import SlabStrategy, Strategy
from .survivors import Survivors

log = logging.getLogger(__name__)

MIN_BUDGET = 8
POSITION_PERIOD = 1 << 15  # positions start again after this many, since float32 angles get coarse


@dataclass(eq=False)
class ForgettingStrategy(SlabStrategy):
    """Exact until a text outgrows the budget. Only `score` is left to define."""

    evicts = True
    budget: int | None = None  # the most tokens held. None: the context, but at most half the trained one
    block: int | None = None  # how many are evicted at once. None: an eighth of the budget
    sinks: int = 4  # the first tokens always stay, and so does a system prompt
    recent: int | None = None  # so do this many of the newest. None: half the budget

    def __post_init__(self) -> None:
        for name, least in (("budget", MIN_BUDGET), ("block", 1), ("sinks", 0), ("recent", 0)):
            require_at_least(name, getattr(self, name), least)

    # What a strategy must define.

    @abstractmethod
    def score(self, held: Held) -> Array:
        """[KV heads, slots], or [slots] for all alike. The lowest go; of equals, the oldest."""

    # What a strategy may define.

    @property
    def observed_queries(self) -> int:
        """How many of the last tokens' queries `score` wants."""
        return 0

    @property
    def reach(self) -> int:
        """How many positions the held tokens may span. Older ones go whatever their score."""
        return self.model.config.reach

    def reposition(self, indices: Numpy, protected: int, length: int) -> tuple[Array, int]:
        """Positions for the survivors, which are [layers, heads, slots] of a text's indices, and for the next token.

        All keep their true distances, but the protected first ones move up to stay within reach.
        """
        positions = indices.copy()
        positions[:, :, :protected] += self._first_within_reach(length)[:, None, None]
        # A token is out of reach before the second restart of its life, so it is rotated once at most.
        restart = length - length % max(POSITION_PERIOD, self.reach)
        return positions - restart, length - restart

    # Sizes.

    @concerning("strategy")
    def slots_per_sequence(self, group: CacheGroup, context: int, config: Config) -> int:
        """Settles the sizes that were left to the context, and checks them all."""
        # A token out of the model's reach goes whatever its score. A budget of half the reach leaves a real choice.
        self.capacity = self.budget or min(context, config.reach // 2)
        self.evicted_at_once: int = self.block or max(self.capacity // 8, 1)
        half = self.capacity // 2
        kept = self.capacity - self.evicted_at_once
        if self.capacity > context:
            problem = f"budget={self.budget} exceeds the context of {context}."
            raise UsageError(naming("{} Lower it, or raise {context}.", problem))
        for name, value in (("block", self.evicted_at_once), ("sinks", self.sinks)):
            if value > half:
                raise UsageError(f"{name}={value} exceeds half the budget of {self.capacity}. Lower it.")
        if self.sinks + (self.recent or 0) > kept:
            raise UsageError(
                f"An eviction keeps {kept} tokens, too few for the sinks and recent={self.recent}. Lower it."
            )
        if self.observed_queries > self.evicted_at_once:
            raise UsageError(
                f"{self} observes {self.observed_queries} queries, but evicts every {self.evicted_at_once} tokens. "
                "Raise its block."
            )
        return self.capacity

    def set_up(self) -> int:
        refuse_if_split(self, self.model.backend.has_collectives)
        self.slots_per_sequence(self.cache_group, self.context, self.model.config)
        # By seat.
        self._survivors: dict[int, Survivors] = {}
        self._queries: dict[int, Numpy] = {}  # [layers, the slab's last slots, heads * head_dim]
        if type(self).reach is ForgettingStrategy.reach and self.capacity + self.evicted_at_once > self.reach:
            log.warning(
                "The model sees only %d positions back, so %s must evict the oldest tokens, whatever their scores. "
                "Lower its budget.",
                self.reach,
                self,
            )
        return self.max_batch * self.capacity

    @property
    def max_protected(self) -> int:
        return self.capacity // 2

    def _pinned(self, protected: int) -> int:
        return max(self.sinks, min(protected, self.max_protected))

    def has_spared(self, sequence: Sequence, protected: int) -> bool:
        survivors = self.survivors(sequence)
        return not survivors or len(survivors.originals) == self._pinned(protected)

    @property
    def approximate(self) -> bool:
        return True

    def is_exact(self, sequence: Sequence) -> bool:
        return not sequence.forgotten

    @property
    def suits_drafts(self) -> bool:
        return True

    @property
    def max_pass_tokens(self) -> int:
        return self.model.backend.chunk

    def reserved_slots(self) -> int:
        return len(self.sequences) * self.capacity

    # Where tokens are.

    def first_slot(self, sequence: Sequence) -> int:
        return sequence.seat * self.capacity

    def survivors(self, sequence: Sequence) -> Survivors | None:
        """What the sequence's latest eviction left in this group."""
        return self._survivors.get(sequence.seat)

    def _set_survivors(self, sequence: Sequence, survivors: Survivors) -> None:
        self._survivors[sequence.seat] = survivors
        sequence.earliest_truncation = survivors.length
        sequence.forgotten = survivors.forgotten
        sequence.position_shift = survivors.next_position - survivors.length

    def first_held(self, sequence: Sequence) -> int:
        """Heads hold different tokens, so the survivors count as the positions just before the newer ones."""
        survivors = self.survivors(sequence)
        return survivors.forgotten if survivors else 0

    def extents(self, sequence: Sequence, start: int, stop: int) -> list[range]:
        shift = self.first_slot(sequence) - self.first_held(sequence)
        return [range(start + shift, stop + shift)]

    def select(self, spans: list[Span], window: int | None) -> PagedView:
        slabs = np.array([[span.sequence.seat] for span in spans], dtype=np.int32)
        lengths = np.array([span.stop - self.first_held(span.sequence) for span in spans], dtype=np.int32)
        return PagedView(self.capacity, slabs, lengths, [len(span.tokens) for span in spans], window)

    def rewind_point(self, sequence: Sequence, length: int) -> int:
        survivors = self.survivors(sequence)
        return length if not survivors or length >= survivors.length or length >= survivors.unbroken_from else 0

    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        (slots,) = self.extents(sequence, start or self.first_held(sequence), stop)
        self.cache.clear(slots.start, slots.stop)
        survivors = self.survivors(sequence)
        if not start:
            self._survivors.pop(sequence.seat, None)
            self._queries.pop(sequence.seat, None)
        elif survivors and start < survivors.length:
            self._survivors[sequence.seat] = survivors.cut_to(start)

    def share(self, parent: Sequence, child: Sequence) -> None:
        self.cache.copy(self.first_slot(parent), self.first_slot(child), parent.held)
        if survivors := self.survivors(parent):
            self._survivors[child.seat] = survivors
        if parent.seat in self._queries:
            self._queries[child.seat] = self._queries[parent.seat].copy()

    def _all_held(self, sequence: Sequence) -> Survivors:
        group = self.cache_group
        survivors = self.survivors(sequence) or Survivors.none(len(group.layers), group.kv_heads)
        return survivors.extended_to(len(sequence))

    def draw(self, width: int) -> list[str]:
        lines = [f"{self.capacity} slots a slab.  Text from left to right: █ held  ▓▒░ by fewer heads  · forgotten"]
        for sequence in self.sequences:
            lines.append(f"slab {sequence.seat:<2} holds {sequence.held:,} of {len(sequence):,} tokens")
            lines += draw_held(self._all_held(sequence).indices, len(sequence), width)
        return lines

    # Saving.

    def export_state(self, sequence: Sequence) -> dict[str, Numpy]:
        survivors = self.survivors(sequence)
        state = survivors.as_arrays() if survivors else {}
        if survivors and sequence.seat in self._queries:
            state["queries"] = self._queries[sequence.seat].copy()
            # Free slots may have those of text that was taken back.
            state["queries"][:, max(sequence.held - self.max_restored_tokens, 0) :] = 0
        return state

    def import_state(self, sequence: Sequence, state: dict[str, Numpy]) -> None:
        self._set_survivors(sequence, Survivors.from_arrays(state))
        if "queries" in state:
            self._queries[sequence.seat] = state["queries"].copy()

    @property
    def max_restored_tokens(self) -> int:
        """An eviction needs the last slots' queries, which only computing gives."""
        return self.capacity - self.observed_queries

    # The queries of the tokens that go into a slab's last slots.

    def _observed_places(self, spans: list[Span]) -> dict[int, tuple[int, int]]:
        """By row of the pass: the seat, and the place among its observed queries."""
        first_observed = self.capacity - self.observed_queries
        slots = [(span.sequence.seat, span.sequence.held + at) for span in spans for at in range(len(span.tokens))]
        return {row: (seat, slot - first_observed) for row, (seat, slot) in enumerate(slots) if slot >= first_observed}

    def wanted_queries(self, spans: list[Span]) -> Observed | None:
        rows = list(self._observed_places(spans))
        return Observed(rows, self._zero_queries(len(rows))) if rows else None

    def keep_queries(self, spans: list[Span], observed: Observed) -> None:
        for (seat, place), queries in zip(self._observed_places(spans).values(), observed.queries.swapaxes(0, 1)):
            if seat not in self._queries:
                self._queries[seat] = self._zero_queries(self.observed_queries)
            self._queries[seat][:, place] = queries

    def _zero_queries(self, count: int) -> Numpy:
        group = self.cache_group
        return np.zeros((len(group.layers), count, group.heads * group.head_dim), dtype=np.float32)

    # Evicting.

    def room(self, sequence: Sequence) -> int:
        return self.capacity - (len(sequence) - self.first_held(sequence))

    def make_room(self, sequence: Sequence) -> None:
        """If `score` fails or is stopped, nothing has changed."""
        first = self.first_slot(sequence)
        before = self._all_held(sequence)
        originals = before.originals
        if not self.survivors(sequence):
            originals = as_numpy(self.cache.fetch(first, first + self._pinned(sequence.protected)))
        protected = len(originals)
        kept = self._choose(sequence, before.indices, protected)
        indices = np.take_along_axis(before.indices, kept, axis=2)
        positions, next_position = self._positions(indices, protected, len(sequence))
        shifts = positions - np.take_along_axis(before.positions, kept, axis=2)

        self.cache.gather(first, first + kept)
        self.cache.clear(first + kept.shape[2], first + self.capacity)
        if shifts[:, :, :protected].any():
            self.cache.write(first, originals)
            shifts[:, :, :protected] = positions[:, :, :protected] - np.arange(protected)
        self.cache.rotate(first, shifts)
        self._set_survivors(sequence, Survivors(len(sequence), next_position, indices, positions, originals))

    def _positions(self, indices: Numpy, protected: int, length: int) -> tuple[Numpy, int]:
        try:
            chosen, next_position = self.reposition(indices.copy(), protected, length)
            return np.broadcast_to(np.asarray(chosen), indices.shape).astype(np.int64), int(next_position)
        except Exception as error:
            raise ModelError(
                f"{self} failed to place tokens: {error!r:.200}. "
                f"reposition() must return {list(indices.shape)} positions and the next one."
            ) from error

    def _choose(self, sequence: Sequence, indices: Numpy, protected: int) -> Numpy:
        """[layers, heads, survivors]: their slots, ascending."""
        scores = np.stack([self._scores(sequence, layer, own) for layer, own in enumerate(indices)])
        recent = self.capacity // 2 if self.recent is None else self.recent
        scores[:, :, self.capacity - recent :] = np.inf
        scores[indices < protected + self._first_within_reach(len(sequence))[:, None, None]] = -np.inf
        worst_first = np.argsort(scores[:, :, protected:], axis=2, kind="stable") + protected
        stays = np.ones(scores.shape, dtype=np.bool_)
        np.put_along_axis(stays, worst_first[:, :, : self.evicted_at_once], False, axis=2)
        return np.nonzero(stays)[2].reshape(*scores.shape[:2], -1)

    def _scores(self, sequence: Sequence, layer: int, indices: Numpy) -> Numpy:
        """Made finite, because _choose() uses infinities for the tokens that must stay or go."""
        group = self.cache_group
        observed = self._queries[sequence.seat][layer] if sequence.seat in self._queries else self._zero_queries(0)
        queries = observed.reshape(-1, group.kv_heads, group.heads // group.kv_heads, group.head_dim)
        slots = range(self.first_slot(sequence), self.first_slot(sequence) + self.capacity)
        # score() gets copies, so it does no harm if it writes to them.
        held = Held(list(group.layers)[layer], indices.copy(), queries.transpose(1, 2, 0, 3).copy(), self.cache, slots)
        try:
            given = interruptible(self.score, held)
        except Exception as error:
            raise ModelError(
                f"{self} failed to score tokens: {error!r:.200}. Correct its score(); KVCHAT_DEBUG=1 shows where."
            ) from error
        try:
            scores = np.asarray(given, dtype=np.float64)
            if scores.shape[-1:] != (self.capacity,):
                raise ValueError(f"it returned {type(given).__name__} of shape {list(scores.shape)}")
            return np.nan_to_num(np.broadcast_to(scores, indices.shape))
        except Exception as error:
            raise ModelError(
                f"{self} failed to score tokens: {error!r:.200}. score() must return {list(indices.shape)} numbers."
            ) from error

    def _first_within_reach(self, length: int) -> Numpy:
        """For each layer, the oldest position that the last token before the next eviction may see.

        A view counts a sliding window in slots. That is right if the layer holds nothing beyond it, or has no gaps.
        """
        reaches = [min(spec.window or self.reach, self.reach) for spec in self.cache_group.layers.values()]
        first: Numpy = length + self.evicted_at_once - np.maximum(reaches, self.capacity)
        return first.clip(min=0)


@concerning("strategy")
def refuse_if_split(strategy: Strategy, is_split: bool) -> None:
    if is_split and strategy.evicts:
        raise UsageError(naming("{} cannot evict from a split model's cache. Drop {parallel}, or use paged.", strategy))
