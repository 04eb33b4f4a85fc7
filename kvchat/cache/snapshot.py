"""One sequence's keys and values outside any cache, in a layout that every strategy and back end takes.

As a file (format version 2) it is safetensors: `tokens`, int64, and `kv`, [slots, layers, 2, KV heads, head_dim]
in the cache's type; if that is quantised, `kv` has codes, and there are `scales`. After an eviction there are fewer
slots than tokens, the fields of Survivors, and any `queries`. Its labels say what the numbers depend on.
Version 1 is the same without q4 and evictions.
"""

import hashlib
import logging
import uuid
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvchat.backends.cache import KV_STORAGE, CacheShape
from kvchat.core.formats import QUANTIZATION_VERSION
from kvchat.core.kv_formats import KV_SCALES, dequantize_pairs, quantize_pairs
from kvchat.models.identity import identify
from kvchat.system.interrupts import uninterrupted
from kvchat.system.tensor_file import read_tensors, write_tensors
from kvchat.system.tensor_header import KV_CACHE_FORMAT
from kvchat_weights import Checkpoint, Config
from kvchat_weights.arrays import Numpy, as_numpy

from .forgetting import ForgettingStrategy
from .registry import is_class_path
from .sequence import Sequence, Span
from .strategy import Strategy, runner_of
from .survivors import Survivors

log = logging.getLogger(__name__)

VERSION = 2
_READABLE_VERSIONS = ("1", "2")
_PIECE = 256  # tokens at a time, so that converting them needs little memory
_ROPE_FIELDS_OF_VERSION_1 = ("factor", "trained", "turns", "truncate", "amplitude")


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    kv: Numpy
    scales: Numpy | None = None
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
    """`length` must be reusable."""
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
    queries = sequence.queries.copy() if sequence.survivors and sequence.queries is not None else None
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
        if snapshot.survivors:  # a part of those is no state that the sequence ever had
            strategy.truncate(sequence, 0)
        raise


def _room(strategy: Strategy) -> int:
    """Tokens whose queries will be wanted must be computed."""
    if isinstance(strategy, ForgettingStrategy):
        return strategy.capacity - strategy.observed_queries
    return strategy.context


def _joined(runs: list[range]) -> list[range]:
    joined = runs[:1]
    for run in runs[1:]:
        if run.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


def _config_digest(config: Config) -> str:
    return hashlib.sha256(_spelled(config).encode()).hexdigest()[:16]


def _spelled(value: Any) -> str:
    """As repr() did in version 1. A later field joins only if it is not at its default, so it orphans no cache."""
    if not is_dataclass(value):
        return repr(value)
    parts = []
    for field in fields(value):
        own = getattr(value, field.name)
        if own != field.default or field.name in _ROPE_FIELDS_OF_VERSION_1:
            parts.append(f"{field.name}={_spelled(own)}")
    return f"{type(value).__name__}({', '.join(parts)})"


def _conditions(checkpoint: Checkpoint, strategy: Strategy, has_forgotten: bool) -> dict[str, str]:
    model = strategy.model
    weights = model.quantize
    if weights in ("q8", "q4"):
        weights += f" version {QUANTIZATION_VERSION}"
    return {
        "model": f"{identify(checkpoint.tensors).name}-{_config_digest(checkpoint.config)}",
        "quantisation": f"{weights}, computed in {model.backend.precision}",
        "cache type": strategy.kv_dtype,
        "mask": mask_of(strategy, has_forgotten),
    }


def write(path: Path, snapshot: Snapshot, checkpoint: Checkpoint, strategy: Strategy) -> None:
    parts = {"kv": snapshot.kv, "scales": snapshot.scales, "queries": snapshot.queries}
    tensors = {name: part for name, part in parts.items() if part is not None}
    tensors["tokens"] = np.array(snapshot.tokens, dtype=np.int64)
    if survivors := snapshot.survivors:
        tensors["evicted at"] = np.array([survivors.length, survivors.next_position], dtype=np.int64)
        tensors |= {"indices": survivors.indices, "positions": survivors.positions, "originals": survivors.originals}
    labels = {"format": KV_CACHE_FORMAT, "version": str(VERSION)}
    write_tensors(path, tensors, labels | _conditions(checkpoint, strategy, has_forgotten=survivors is not None))


def read(path: Path, checkpoint: Checkpoint, strategy: Strategy) -> Snapshot | None:
    """None, with a notice, if the file is of no use to this model and strategy."""
    tensors, labels = read_tensors(path) or ({}, {})
    has_forgotten = "evicted at" in tensors
    conditions = _conditions(checkpoint, strategy, has_forgotten)
    differing = [name for name, value in conditions.items() if labels.get(name) != value]
    if labels.get("version") not in _READABLE_VERSIONS:
        differing.insert(0, "version")
    if differing:
        reason = f"was made with another {differing[0]}" if labels else "is damaged"
        if differing[0] == "mask" and has_forgotten:
            reason = "has forgotten other tokens than this strategy may"
        log.warning("The saved cache %s %s, so its text is computed again.", path.name, reason)
        return None
    survivors = None
    if has_forgotten:
        length, next_position = tensors["evicted at"].tolist()
        # Copies, since they outlive the file.
        arrays = [tensors[name].copy() for name in ("indices", "positions", "originals")]
        survivors = Survivors(length, next_position, *arrays)
    return Snapshot(tensors["tokens"].tolist(), tensors["kv"], tensors.get("scales"), survivors, tensors.get("queries"))
