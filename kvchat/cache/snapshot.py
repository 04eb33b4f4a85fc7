"""One sequence's keys and values outside any cache, in a layout that every strategy and back end takes."""

import uuid
from dataclasses import dataclass, fields

import numpy as np

from kvchat.backends.cache import KV_STORAGE, CacheShape
from kvchat.core.kv_formats import KV_SCALES, dequantize_pairs, quantize_pairs
from kvchat.system.interrupts import uninterrupted
from kvchat_weights.arrays import Numpy, as_numpy

from .forgetting import ForgettingStrategy
from .registry import is_class_path
from .sequence import Sequence, Span
from .strategy import Strategy, runner_of
from .survivors import Survivors

_PIECE = 256  # tokens at a time, so that converting them needs little memory


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    kv: Numpy  # [slots, layers, 2, KV heads, head_dim], in the cache's type
    scales: Numpy | None = None  # only if `kv` holds quantised codes
    survivors: Survivors | None = None
    queries: Numpy | None = None

    def content(self, start: int, stop: int, shape: CacheShape) -> Numpy:
        if self.scales is None:
            return self.kv[start:stop]
        codes, scales = (np.moveaxis(part[start:stop], 2, 0) for part in (self.kv, self.scales))
        return np.moveaxis(dequantize_pairs(codes, scales, shape.dtype, shape.head_dim), 0, 2)


def is_exact(strategy: Strategy, has_forgotten: bool) -> bool:
    """Whether it has attended as the model was trained to."""
    return not strategy.approximate or (isinstance(strategy, ForgettingStrategy) and not has_forgotten)


def mask_of(strategy: Strategy, has_forgotten: bool = False) -> str:
    """Strategies for which this is equal compute the same keys and values."""
    if is_exact(strategy, has_forgotten):
        return "the model's own"
    options = [getattr(strategy, option.name) for option in fields(strategy)]
    # The name of a function, or of a file that is being edited, does not say what it computes.
    if is_class_path(strategy.name) or not all(isinstance(value, int | float | str | None) for value in options):
        return f"an object, {uuid.uuid4()}"
    if isinstance(strategy, ForgettingStrategy):
        return f"{strategy} holding {strategy.capacity}"
    return str(strategy)


def can_move(sequence: Sequence, first: Strategy, second: Strategy) -> bool:
    """Whether the keys and values that the first has computed for it are right for the second."""
    has_forgotten = sequence.forgotten > 0
    masks_agree = mask_of(first, has_forgotten) == mask_of(second, has_forgotten)
    return first.model is second.model and first.kv_dtype == second.kv_dtype and masks_agree


def take(strategy: Strategy, sequence: Sequence, length: int | None = None) -> Snapshot:
    """Copies the first `length` tokens, or all. They must reach at least to the sequence's latest eviction."""
    tokens = sequence.tokens[:length]
    assert len(tokens) >= sequence.earliest_truncation
    shape = strategy.cache.shape
    slots = len(tokens) - sequence.forgotten
    kv = np.empty((slots, shape.layers, 2, shape.heads, shape.stored_width), KV_STORAGE[shape.dtype])
    scales = np.empty((*kv.shape[:4], 1), KV_SCALES[shape.dtype]) if shape.is_quantized else None
    for start in range(0, slots, _PIECE):
        stop = min(start + _PIECE, slots)
        runs = _joined(strategy.extents(sequence, sequence.forgotten + start, sequence.forgotten + stop))
        content = np.concatenate([as_numpy(strategy.cache.fetch(run.start, run.stop)) for run in runs])
        if scales is not None:
            parts = quantize_pairs(np.moveaxis(content, 2, 0), shape.dtype)
            content, scales[start:stop] = (np.moveaxis(part, 0, 2) for part in parts)
        kv[start:stop] = content
    queries = None
    if isinstance(strategy, ForgettingStrategy) and sequence.survivors and sequence.queries is not None:
        queries = sequence.queries.copy()
        queries[:, max(slots - _room(strategy), 0) :] = 0  # free slots may have those of text that was taken back
    return Snapshot(tokens, kv, scales, sequence.survivors, queries)


def restore(strategy: Strategy, sequence: Sequence, snapshot: Snapshot) -> None:
    """Fills an empty sequence with as much of the snapshot as it can hold."""
    runner = runner_of(strategy)
    runner.arrange([sequence], decoding=False)
    tokens = snapshot.tokens if snapshot.survivors else snapshot.tokens[: _room(strategy)]
    try:
        with uninterrupted():
            sequence.survivors = snapshot.survivors
            sequence.queries = None if snapshot.queries is None else snapshot.queries.copy()
            sequence.tokens.extend(tokens[: sequence.forgotten])
        for start in range(sequence.forgotten, len(tokens), _PIECE):
            span = Span(sequence, start, tokens[start : start + _PIECE])
            slot = sequence.held
            with runner.appending([span]):
                for run in _joined(strategy.extents(sequence, span.start, span.stop)):
                    strategy.cache.write(run.start, snapshot.content(slot, slot + len(run), strategy.cache.shape))
                    slot += len(run)
    except BaseException:
        if snapshot.survivors:  # half of the survivors is not a state that the sequence can go on from
            strategy.truncate(sequence, 0)
        raise


def _room(strategy: Strategy) -> int:
    """How many tokens can be restored. An eviction needs the last slots' queries, which only computing gives."""
    if isinstance(strategy, ForgettingStrategy):
        return strategy.capacity - strategy.observed_queries
    return strategy.context


def _joined(runs: list[range]) -> list[range]:
    """Merges adjacent runs of slots, so that each is copied in one call."""
    joined = runs[:1]
    for run in runs[1:]:
        if run.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined
