"""The base of strategies that keep a share of a text. A subclass says what each token is worth.

The text is compressed a stretch at a time, and each stretch only once. So a sequence can go back to the end of any
stretch, and other sequences can go on from there, without computing.
"""

import math
import sys
from collections import abc
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from kvchat.backends.cache import CacheGroup
from kvchat.core.errors import UsageError, blaming, concerning, require_at_least
from kvchat.core.plan import PagedView, Weighed
from kvchat.system.machine import return_freed_memory
from kvchat_weights import Config
from kvchat_weights.arrays import Numpy

from .evicting import EvictingStrategy
from .ranking import PROTECTED
from .reuse import reusable
from .sequence import Sequence, Span
from .survivors import Survivors

MIN_BLOCK = 16


@dataclass
class _Trial:
    """What has run of a sequence's trial."""

    weights: Numpy  # [layers, KV heads, stretch]
    tokens: int = 0  # at all gaps together


@dataclass(eq=False)
class CompressingStrategy(EvictingStrategy):
    """Exact until a first stretch ends. Only `score` is left to define."""

    shares_pool = True
    adopts_by_salt = True
    compresses = True
    keep: float = 0.25  # the share of a stretch's rows that stay
    block: int = 1024  # the tokens of a stretch, unless a file ends nearby
    sinks: int = 4  # the first tokens always stay, and so does a system prompt
    recent: int | None = None  # so do this many of a stretch's last. None: 32, or an eighth of a small block
    gap: int = 4096  # the positions between a text and the second run of its trial
    shared: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            raise UsageError(f"keep must be above 0 and at most 1; got {self.keep}.")
        for name, least in (("block", MIN_BLOCK), ("sinks", 0), ("recent", 0), ("gap", 0)):
            require_at_least(name, getattr(self, name), least)
        for name, value in (("sinks", self.sinks), ("recent", self._recent)):
            if value > self._shortest:
                raise UsageError(
                    f"{name}={value} exceeds half the block of {self.block}. Lower it, or raise the block."
                )

    def trial(self, tokens: list[int], start: int) -> list[int]:
        """Tokens to try after a text whose stretch from `start` is to be scored; at most two blocks.

        They leave nothing but `held.weights`.
        """
        return []

    # Sizes.

    @property
    def _recent(self) -> int:
        return min(32, self.block // 8) if self.recent is None else self.recent

    @property
    def _shortest(self) -> int:
        """Of a stretch. The longest is a block more."""
        return self.block // 2

    @property
    def _span(self) -> int:
        return self.context + 2 * self.block

    @concerning("strategy")
    def slots_per_sequence(self, group: CacheGroup, context: int, config: Config) -> int:
        windows = [_window(spec.window, config) for spec in group.layers.values()]
        if all(_window(mixer.window, config) for mixer in config.attention_layers.values()):
            raise UsageError(f"{self} compresses only layers without a sliding window, and there is none. Use paged.")
        share = max(self.keep, self._recent / self._shortest)
        kept = sum(min(2 * window, context) if window else share * context for window in windows) / len(windows)
        stretch = self.block + self._shortest
        trial = min(2 * self.block, 2 * context)
        return min(math.ceil(kept) + self.max_protected + stretch + context // self._shortest, context) + trial

    def _needs(self, length: int) -> int:
        return self.slots_per_sequence(self.cache_group, length, self.model.config) if length else 0

    def set_up(self) -> int:
        config = self.model.config
        windows = [_window(spec.window, config) or 0 for spec in self.cache_group.layers.values()]
        self._windows = np.repeat(windows, self.cache_group.kv_heads)  # for each head; 0 is none
        self._trials: dict[int, _Trial] = {}  # by seat
        return max(self.max_batch * self._needs(self.seat_tokens), self._needs(self.context))

    def fits(self, lengths: abc.Mapping[Sequence, int], newcomer: int) -> bool:
        longest = [lengths.get(sequence, len(sequence)) for sequence in self.sequences]
        if max([newcomer, *longest]) <= self.seat_tokens:
            return True
        return sum(map(self._needs, [*longest, min(newcomer, self.context)])) <= self._pool_slots

    def reserved_slots(self) -> int:
        return math.ceil(self._in_use()[0] / self._ragged.heads)

    @property
    def max_protected(self) -> int:
        return self.block

    def _pinned(self, protected: int) -> int:
        return max(self.sinks, min(protected, self.max_protected))

    @property
    def max_restored_tokens(self) -> int:
        return min(self._end_of_stretch(0, ()), self.context)

    def select(self, spans: list[Span], window: int | None) -> PagedView:
        return super().select(spans, _window(window, self.model.config))

    # Stretches.

    @property
    def min_file_tokens(self) -> int:
        """So files put off only the end of a stretch that lies within them, and never one that has passed."""
        return self._shortest

    def _end_of_stretch(self, start: int, file_ends: abc.Sequence[int]) -> int:
        if self.keep == 1:
            return sys.maxsize
        nearby = (end for end in file_ends if self._shortest <= end - start < self._shortest + self.block)
        return next(nearby, start + self.block)

    def _ends(self, file_ends: abc.Sequence[int]) -> Iterator[int]:
        end = 0
        while end < sys.maxsize:
            yield (end := self._end_of_stretch(end, file_ends))

    def shareable_points(self, sequence: Sequence) -> Iterator[int]:
        return self._ends(sequence.file_ends)

    def _history(self, sequence: Sequence) -> tuple[int, ...]:
        survivors = self.survivors(sequence)
        return survivors.history if survivors else ()

    def _start_of_stretch(self, sequence: Sequence) -> int:
        return max(self._history(sequence), default=0)

    def room(self, sequence: Sequence) -> int:
        """A file end that was set too late does not count."""
        file_ends = [end for end in sequence.file_ends if end >= len(sequence)]
        return max(self._end_of_stretch(self._start_of_stretch(sequence), file_ends) - len(sequence), 0)

    # Going back, and sharing.

    def rewind_point(self, sequence: Sequence, length: int) -> int:
        survivors = self.survivors(sequence)
        if not survivors or length >= survivors.length:
            return length
        ends = (end for end in reversed(survivors.history) if end <= length)
        return next((end for end in ends if self._has_windows_at(survivors, end)), 0)

    def _has_windows_at(self, survivors: Survivors, end: int) -> bool:
        if not self._windows.any():
            return True
        heads, _ = survivors.places()
        in_window = (survivors.indices < end) & (survivors.indices > end - self._windows[heads])
        counts = np.bincount(heads[in_window], minlength=len(self._windows))
        return bool((counts >= np.minimum(self._windows - 1, end)).all())

    def reserve(self, span: Span) -> None:
        sequence = span.sequence
        if self.room(sequence):
            self._trials.pop(sequence.seat, None)  # it was given up, and the stretch has grown
        else:
            self._trial_of(sequence).tokens += len(span.tokens)
            self._ragged.resize(sequence.seat, self._lengths(sequence, span.start))  # a run replaces the last
        super().reserve(span)

    def release(self, sequence: Sequence, start: int, stop: int) -> None:
        self._trials.pop(sequence.seat, None)
        super().release(sequence, start, stop)

    def suitable_length(self, sequence: Sequence, protected: int, file_ends: abc.Sequence[int]) -> int:
        survivors = self.survivors(sequence)
        if survivors and survivors.protected != self._pinned(protected):
            return 0
        agreed = 0
        wanted = self._ends(file_ends)
        for end in self._history(sequence):
            if end != next(wanted):
                return agreed
            agreed = end
        return min(next(wanted), len(sequence))

    def adopt(self, sequence: Sequence, tokens: list[int]) -> int:
        """Takes the pages of whichever sequence has come furthest, so that texts that run together are scored once."""
        text = sequence.tokens + tokens

        def offer(other: Sequence) -> tuple[int, int]:
            suitable = self.suitable_length(other, sequence.protected, sequence.file_ends)
            length = reusable(self.cache_manager.placements, other, text[:suitable])
            return length, sum(end <= length for end in self._history(other))

        others = [other for other in self.sequences if other.salt == sequence.salt and not other.is_cut]
        offers = {other: offer(other) for other in others if other is not sequence}
        best = max(offers, key=offers.__getitem__, default=None)
        if best is None or offers[best] <= (len(sequence), len(self._history(sequence))):
            return 0
        length, _ = offers[best]
        self._trials.pop(sequence.seat, None)
        self._share_first(best, sequence, length)
        return length - len(sequence)

    # Compressing.

    def _quota(self, sequence: Sequence) -> tuple[int, int]:
        """How many of the stretch's rows stay in layers without a window, and how many there are."""
        start = self._start_of_stretch(sequence)
        length = len(sequence) - start
        heads = int(np.count_nonzero(self._windows == 0))
        protected = min(max(self._all_pinned(sequence) - start, 0), length)
        rest = length - protected
        return protected * heads + round(max(self.keep * rest, min(self._recent, rest)) * heads), length * heads

    def _all_pinned(self, sequence: Sequence) -> int:
        survivors = self.survivors(sequence)
        return survivors.protected if survivors else self._pinned(sequence.protected)

    def next_trial(self, sequence: Sequence, most: int) -> Span | None:
        staying, rows = self._quota(sequence)
        if staying == rows:
            return None
        vocab = self.model.config.vocab_size
        longest = 2 * min(self.block, len(sequence))
        with blaming(self, "trial"):
            tokens = list(map(int, self.trial(list(sequence.tokens), self._start_of_stretch(sequence))))
            if len(tokens) > longest or not all(0 <= token < vocab for token in tokens):
                raise ValueError(f"it must return at most {longest} token ids, each below {vocab}")
        gaps = self.trial_gaps(len(sequence) + len(tokens))
        done = self._trial_of(sequence).tokens
        if done == len(gaps) * len(tokens):
            return None
        run, tried = divmod(done, len(tokens))
        return Span(sequence, len(sequence) + tried, tokens[tried : tried + most], gap=gaps[run])

    def trial_gaps(self, length: int) -> tuple[int, ...]:
        """A trial runs nearby and from afar, since other heads look up distant text. `length` includes the trial."""
        config = self.model.config
        gap = min(self.gap, config.reach - length)
        # A window counts rows, so it would show some from further away than it ever does.
        has_windows = any(_window(mixer.window, config) for mixer in config.attention_layers.values())
        return (0,) if gap <= 0 or has_windows else (0, gap)

    def _trial_of(self, sequence: Sequence) -> _Trial:
        if sequence.seat not in self._trials:
            group = self.cache_group
            shape = (len(group.layers), group.kv_heads, len(sequence) - self._start_of_stretch(sequence))
            self._trials[sequence.seat] = _Trial(np.zeros(shape, dtype=np.float32))
        return self._trials[sequence.seat]

    def wanted_weights(self, spans: list[Span]) -> Weighed | None:
        sequence = spans[0].sequence
        if self.room(sequence):
            return None
        weights = self._trial_of(sequence).weights
        first_rows = np.where(self._windows, -1, self._lengths(sequence, self._start_of_stretch(sequence)))
        return Weighed(first_rows.astype(np.int64).reshape(weights.shape[:2]), weights)

    def make_room(self, sequence: Sequence) -> None:
        """If `score` fails or is stopped, nothing has changed."""
        self._compress(sequence)
        self._ragged.pack()
        return_freed_memory()

    def _compress(self, sequence: Sequence) -> None:
        start = self._start_of_stretch(sequence)
        held = self._all_held(sequence)
        heads, _ = held.places()
        is_new = held.indices >= start
        weights = np.zeros(len(heads), dtype=np.float32)
        weights[is_new] = self._trial_of(sequence).weights.ravel()
        shown = np.where(self._windows, 0, len(sequence) - start)
        no_queries = np.zeros((len(self.cache_group.layers), 0, 0), dtype=np.float32)
        worth, held = self._score_rows(sequence, held, shown, no_queries, weights)
        worth[(held.indices < held.protected) | (held.indices >= len(sequence) - self._recent)] = PROTECTED

        competes = is_new & (self._windows[heads] == 0)
        stays = self._in_windows(sequence, held, self._windows[heads])
        if competes.any():
            stays[competes] = self._best(worth[competes], held.indices[competes], shown, self._quota(sequence)[0])
        self.release(sequence, len(sequence), len(sequence))  # the trial's rows
        self._ragged.keep(sequence.seat, stays)
        self._set_survivors(sequence, replace(held.only(stays), history=(*held.history, len(sequence))))

    def _in_windows(self, sequence: Sequence, held: Survivors, windows: Numpy) -> Numpy:
        """A sliding layer keeps what is needed to go on from here, and from the latest file's end."""
        file_end = max((end for end in sequence.file_ends if end in (*held.history, len(sequence))), default=0)
        stays: Numpy = (windows == 0) | (held.indices < held.protected)
        for end in (file_end, len(sequence)):
            stays |= (held.indices < end) & (held.indices > end - windows)
        return stays


def _window(window: int | None, config: Config) -> int | None:
    """None if it hides nothing."""
    return window if window and window < config.max_context else None
