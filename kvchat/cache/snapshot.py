"""One sequence's keys and values outside any cache, in a layout that every strategy and back end takes.

As a file (format version 1) it is safetensors: `tokens`, int64, and `kv`, [tokens, layers, 2, KV heads, head_dim]
in the cache's type; with q8, also `scales`. Its labels say what the numbers depend on.
"""

import hashlib
import logging
import uuid
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from kvchat.backends.base import KV_STORAGE
from kvchat.core.formats import QUANTIZATION_VERSION, quantize_heads
from kvchat.models.identity import identify
from kvchat.system.tensor_file import read_tensors, write_tensors
from kvchat.system.tensor_header import KV_CACHE_FORMAT
from kvchat_weights import Checkpoint, Config
from kvchat_weights.arrays import Numpy, as_numpy

from .sequence import Sequence, Span
from .strategy import Strategy, runner_of

log = logging.getLogger(__name__)

VERSION = 1
_PIECE = 256  # tokens at a time, so that converting them needs little memory
_CONFIG_FIELDS = (
    "family",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "heads",
    "kv_heads",
    "head_dim",
    "norm_eps",
    "max_context",
    "rope",
    "windows",
    "rotates",
    "qkv_bias",
    "output_bias",
    "mlp_bias",
    "qk_norm",
    "tied",
    "dtype",
)


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    kv: Numpy
    scales: Numpy | None = None

    def content(self, start: int, stop: int) -> Numpy:
        if self.scales is None:
            return self.kv[start:stop]
        return self.kv[start:stop] * self.scales[start:stop]


def mask_of(strategy: Strategy) -> str:
    """Strategies for which this is equal compute the same keys and values."""
    if not strategy.approximate:
        return "the model's own"
    if not all(isinstance(getattr(strategy, option.name), int | float | str | None) for option in fields(strategy)):
        return f"an object, {uuid.uuid4()}"  # a function's name does not say what it computes, so it equals no other
    return str(strategy)


def are_interchangeable(first: Strategy, second: Strategy) -> bool:
    """Whether keys and values that one has computed are right for the other."""
    return first.model is second.model and first.kv_dtype == second.kv_dtype and mask_of(first) == mask_of(second)


def take(strategy: Strategy, sequence: Sequence, length: int | None = None) -> Snapshot:
    tokens = sequence.tokens[:length]
    shape = strategy.cache.shape
    kv = np.empty((len(tokens), shape.layers, 2, shape.heads, shape.head_dim), KV_STORAGE[shape.dtype])
    scales = np.empty((*kv.shape[:4], 1), np.float32) if shape.dtype == "q8" else None
    for start in range(0, len(tokens), _PIECE):
        stop = min(start + _PIECE, len(tokens))
        runs = _joined(strategy.extents(sequence, start, stop))
        content = np.concatenate([as_numpy(strategy.cache.fetch(run.start, run.stop)) for run in runs])
        if scales is not None:
            content, scales[start:stop] = quantize_heads(content)
        kv[start:stop] = content
    return Snapshot(tokens, kv, scales)


def restore(strategy: Strategy, sequence: Sequence, snapshot: Snapshot) -> None:
    """Fills an empty sequence with as much of the snapshot as its context holds."""
    runner = runner_of(strategy)
    runner.arrange([sequence], decoding=False)
    tokens = snapshot.tokens[: strategy.context]
    for start in range(0, len(tokens), _PIECE):
        span = Span(sequence, start, tokens[start : start + _PIECE])
        position = start
        with runner.appending([span]):
            for run in _joined(strategy.extents(sequence, span.start, span.stop)):
                strategy.cache.write(run.start, snapshot.content(position, position + len(run)))
                position += len(run)


def _joined(runs: list[range]) -> list[range]:
    joined = runs[:1]
    for run in runs[1:]:
        if run.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


def _config_digest(config: Config) -> str:
    """Spells version 1's fields as repr() did, so that a new field does not orphan every saved cache.

    A new field that changes keys or values must join the text, but only where it departs from its default.
    """

    def spelled(name: str) -> str:
        return f"{name}={getattr(config, name)!r}"

    text = f"Config({', '.join(map(spelled, _CONFIG_FIELDS))})"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _conditions(checkpoint: Checkpoint, strategy: Strategy) -> dict[str, str]:
    model = strategy.model
    weights = model.quantize
    if weights != "none":
        weights += f" version {QUANTIZATION_VERSION}"
    return {
        "version": str(VERSION),
        "model": f"{identify(checkpoint.tensors).name}-{_config_digest(checkpoint.config)}",
        "quantisation": f"{weights}, computed in {model.backend.precision}",
        "cache type": strategy.kv_dtype,
        "mask": mask_of(strategy),
    }


def write(path: Path, snapshot: Snapshot, checkpoint: Checkpoint, strategy: Strategy) -> None:
    tensors = {"tokens": np.array(snapshot.tokens, dtype=np.int64), "kv": snapshot.kv}
    if snapshot.scales is not None:
        tensors["scales"] = snapshot.scales
    write_tensors(path, tensors, {"format": KV_CACHE_FORMAT} | _conditions(checkpoint, strategy))


def read(path: Path, checkpoint: Checkpoint, strategy: Strategy) -> Snapshot | None:
    """None, with a notice, if the file is of no use to this model and strategy."""
    tensors, labels = read_tensors(path) or ({}, {})
    differing = [name for name, value in _conditions(checkpoint, strategy).items() if labels.get(name) != value]
    if differing:
        reason = f"was made with another {differing[0]}" if labels else "is damaged"
        log.warning("The saved cache %s %s, so its text is computed again.", path.name, reason)
        return None
    return Snapshot(tensors["tokens"].tolist(), tensors["kv"], tensors.get("scales"))
