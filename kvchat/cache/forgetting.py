"""The base of strategies that stay within a budget, however long the text. A subclass says what each token is worth.

When the heads hold `budget` tokens each, on average, `block` of them go. So evictions come after fixed numbers of
tokens, and an answer does not depend on how a text was cut into passes.
"""

import logging
from collections import abc
from dataclasses import dataclass, replace

import numpy as np

from kvchat.backends.cache import CacheGroup, turned
from kvchat.core.errors import UsageError, blaming, concerning, require_at_least
from kvchat.core.naming import naming
from kvchat.core.plan import Observed
from kvchat_weights import Config
from kvchat_weights.arrays import Array, Numpy, convert

from .evicting import EvictingStrategy
from .ragged import pieces
from .ranking import OUT_OF_REACH, PROTECTED, RECENT
from .sequence import Sequence, Span
from .survivors import Survivors

log = logging.getLogger(__name__)

MIN_BUDGET = 8
POSITION_PERIOD = 1 << 15  # positions start again after this many, since float32 angles get coarse


@dataclass(eq=False)
class ForgettingStrategy(EvictingStrategy):
    """Exact until a text outgrows the budget. Only `score` is left to define."""

    is_endless = True
    budget: int | None = None  # the most tokens held. None: the context, but at most half the trained one
    block: int | None = None  # how many are evicted at once. None: an eighth of the budget
    sinks: int = 4  # the first tokens always stay, and so does a system prompt
    recent: int | None = None  # so do this many of the newest. None: half the budget

    def __post_init__(self) -> None:
        for name, least in (("budget", MIN_BUDGET), ("block", 1), ("sinks", 0), ("recent", 0)):
            require_at_least(name, getattr(self, name), least)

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
        A head that is shorter than others ends with -1s.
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
        self.slots_per_sequence(self.cache_group, self.context, self.model.config)
        # By seat.
        self._queries: dict[int, Numpy] = {}  # [layers, the last tokens before an eviction, heads * head_dim]
        # The protected first tokens as they were computed, [slots, layers, 2, heads, head_dim].
        # They move at every eviction. Starting from this copy each time, their rounding errors do not add up.
        self._originals: dict[int, Numpy] = {}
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

    @property
    def _span(self) -> int:
        return self.capacity

    def reserved_slots(self) -> int:
        return len(self.sequences) * self.capacity

    # Going back, and sharing.

    def suitable_length(self, sequence: Sequence, protected: int, file_ends: abc.Sequence[int]) -> int:
        survivors = self.survivors(sequence)
        return len(sequence) if not survivors or survivors.protected == self._pinned(protected) else 0

    def loose_rewind_point(self, sequence: Sequence, length: int) -> int:
        survivors = self.survivors(sequence)
        return length if not survivors or length >= survivors.length or length >= survivors.unbroken_from else 0

    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        sequence.is_cut |= start < sequence.earliest_truncation
        super().release(sequence, start, stop)
        if not start:
            self._queries.pop(sequence.seat, None)
            self._originals.pop(sequence.seat, None)

    def share(self, parent: Sequence, child: Sequence) -> None:
        super().share(parent, child)
        for by_seat in (self._queries, self._originals):
            if parent.seat in by_seat:
                by_seat[child.seat] = by_seat[parent.seat].copy()

    # Saving.

    def export_state(self, sequence: Sequence) -> dict[str, Numpy]:
        state = super().export_state(sequence)
        if state:
            state["originals"] = self._originals[sequence.seat]
        if state and sequence.seat in self._queries:
            state["queries"] = self._queries[sequence.seat].copy()
            # The later places may have those of text that was taken back.
            state["queries"][:, max(sequence.held - self.max_restored_tokens, 0) :] = 0
        return state

    def import_state(self, sequence: Sequence, state: dict[str, Numpy]) -> None:
        super().import_state(sequence, state)
        self._originals[sequence.seat] = state["originals"].copy()
        if "queries" in state:
            self._queries[sequence.seat] = state["queries"].copy()

    @property
    def max_restored_tokens(self) -> int:
        """An eviction needs the last tokens' queries, which only computing gives."""
        return self.capacity - self.observed_queries

    # The queries of the last tokens before an eviction.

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
        survivors = self.survivors(sequence)
        return self.capacity - len(sequence) + (survivors.forgotten if survivors else 0)

    def make_room(self, sequence: Sequence) -> None:
        """If `score` fails or is stopped, nothing has changed."""
        held = self._all_held(sequence)
        queries = self._queries.get(sequence.seat, self._zero_queries(0))
        worth, held = self._score_rows(sequence, held, held.counts, queries, np.zeros(len(held.indices), np.float32))
        self._overrule(worth, held)
        stays = self._best(worth, held.indices, held.counts, len(worth) - self.evicted_at_once * len(held.counts))
        left = held.only(stays)
        moved = self._repositioned(left)

        if not self.survivors(sequence):
            first = self.first_slot(sequence)
            self._originals[sequence.seat] = self._ragged.fetch(first, first + held.protected)
        self._ragged.keep(sequence.seat, stays)
        self._set_survivors(sequence, moved)
        self._rotate(sequence, moved, moved.positions - left.positions)

    def _overrule(self, worth: Numpy, held: Survivors) -> None:
        """Marks the rows that must stay or go, whatever their scores."""
        group = self.cache_group
        layers = held.places()[0] // group.kv_heads
        recent = self.capacity // 2 if self.recent is None else self.recent
        # A view counts a sliding window in rows. That is right if the layer holds nothing beyond it, or has no gaps.
        needs_all = np.array([(spec.window or self.capacity) < self.capacity for spec in group.layers.values()])
        worth[held.indices >= held.length - recent] = RECENT
        worth[needs_all[layers]] = PROTECTED
        worth[held.indices < held.protected + self._first_within_reach(held.length)[layers]] = OUT_OF_REACH
        worth[held.indices < held.protected] = PROTECTED

    def _first_within_reach(self, length: int) -> Numpy:
        """For each layer, the oldest position that the last token before the next eviction may see."""
        reaches = [min(spec.window or self.reach, self.reach) for spec in self.cache_group.layers.values()]
        first: Numpy = length + self.evicted_at_once - np.maximum(reaches, self.capacity)
        return first.clip(min=0)

    def _repositioned(self, left: Survivors) -> Survivors:
        places = left.places()
        padded = np.full((len(left.counts), left.counts.max()), -1)
        padded[places] = left.indices
        indices = padded.reshape(len(self.cache_group.layers), self.cache_group.kv_heads, -1)
        with blaming(self, "reposition"):
            chosen, next_position = self.reposition(indices, left.protected, left.length)
            positions = np.broadcast_to(np.asarray(chosen), indices.shape).reshape(padded.shape)[places]
            return replace(left, positions=positions.astype(np.int32), next_position=int(next_position))

    def _rotate(self, sequence: Sequence, left: Survivors, shifts: Numpy) -> None:
        """Turns the keys that have moved. The protected ones start from their originals."""
        group = self.cache_group
        heads, rows = left.places()
        originals = self._originals[sequence.seat]
        moved = np.flatnonzero(shifts)
        for piece in pieces(len(moved)):
            own = moved[piece]
            content = convert(self._ragged.take_rows(sequence.seat, heads[own], rows[own]), np.float32)
            layers, within = np.divmod(heads[own], group.kv_heads)
            is_first = rows[own] < left.protected
            as_computed = originals[rows[own][is_first], layers[is_first], :, within[is_first]]
            content[is_first] = convert(as_computed, np.float32)
            turns = np.where(is_first, left.positions[own] - rows[own], shifts[own])
            content[:, 0] = turned(content[:, 0], turns[:, None] * group.frequencies[layers])
            self._ragged.put_rows(sequence.seat, heads[own], rows[own], content)
