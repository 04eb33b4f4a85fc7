"""One sequence's keys and values outside any cache, in a layout that every strategy and back end takes.

As a file (format version 1) it is safetensors: `tokens`, int64, and `kv`, [tokens, layers, 2, KV heads, head_dim]
in the cache's type; with q8, also `scales`. Its labels say what the numbers depend on.
"""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kvchat.backends.base import KV_STORAGE
from kvchat.core.formats import QUANTIZATION_VERSION, quantize_heads
from kvchat.system.interrupts import uninterrupted
from kvchat.system.tensor_file import read_tensors, write_tensors
from kvchat_weights import Checkpoint

from .strategy import Sequence, Span, Strategy

log = logging.getLogger(__name__)

FORMAT, VERSION = "kvchat-kv-cache", 1
_PIECE = 256  # tokens at a time, so that converting them needs little memory


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    kv: Tensor
    scales: Tensor | None = None

    def content(self, start: int, stop: int) -> Tensor:
        return self.kv[start:stop] if self.scales is None else self.kv[start:stop] * self.scales[start:stop]


def mask_of(strategy: Strategy) -> str:
    """Strategies for which this is equal compute the same keys and values."""
    return str(strategy) if strategy.approximate else "the model's own"


def take(strategy: Strategy, sequence: Sequence, length: int | None = None) -> Snapshot:
    tokens, shape = sequence.tokens[:length], strategy.cache.shape
    kv = torch.empty(len(tokens), shape.layers, 2, shape.heads, shape.head_dim, dtype=KV_STORAGE[shape.dtype])
    scales = torch.empty(*kv.shape[:4], 1) if shape.dtype == "q8" else None
    for start in range(0, len(tokens), _PIECE):
        stop = min(start + _PIECE, len(tokens))
        runs = _joined(strategy.extents(sequence, start, stop))
        content = torch.cat([strategy.cache.read(run.start, run.stop) for run in runs])
        if scales is not None:
            content, scales[start:stop] = quantize_heads(content)
        kv[start:stop] = content
    return Snapshot(tokens, kv, scales)


def restore(strategy: Strategy, sequence: Sequence, snapshot: Snapshot) -> None:
    """Fills an empty sequence with as much of the snapshot as its context holds."""
    with uninterrupted():
        strategy.arrange([sequence], decoding=False)
    tokens = snapshot.tokens[: strategy.context]
    for start in range(0, len(tokens), _PIECE):
        span, at = Span(sequence, start, tokens[start : start + _PIECE]), start
        with strategy.model.backend.all_threads(), strategy._appending([span]):
            for run in _joined(strategy.extents(sequence, span.start, span.stop)):
                strategy.cache.write(run.start, snapshot.content(at, at + len(run)))
                at += len(run)


def _joined(runs: list[range]) -> list[range]:
    joined = runs[:1]
    for run in runs[1:]:
        joined[-1:] = [range(joined[-1].start, run.stop)] if run.start == joined[-1].stop else [joined[-1], run]
    return joined


def _conditions(checkpoint: Checkpoint, strategy: Strategy) -> dict[str, str]:
    backend, config = strategy.model.backend, hashlib.sha256(repr(checkpoint.config).encode()).hexdigest()[:16]
    weights = "none" if backend.quantize == "none" else f"{backend.quantize} version {QUANTIZATION_VERSION}"
    return {
        "version": str(VERSION),
        "model": f"{checkpoint.tensors.identity}-{config}",
        "quantisation": f"{weights}, computed in {backend.precision}",
        "cache type": strategy.kv_dtype,
        "mask": mask_of(strategy),
    }


def write(path: Path, snapshot: Snapshot, checkpoint: Checkpoint, strategy: Strategy) -> None:
    tensors = {"tokens": torch.tensor(snapshot.tokens), "kv": snapshot.kv}
    scales = {} if snapshot.scales is None else {"scales": snapshot.scales}
    write_tensors(path, tensors | scales, {"format": FORMAT} | _conditions(checkpoint, strategy))


def read(path: Path, checkpoint: Checkpoint, strategy: Strategy) -> Snapshot | None:
    """None, with a notice, if the file is of no use to this model and strategy."""
    tensors, labels = read_tensors(path) or ({}, {})
    differing = [name for name, value in _conditions(checkpoint, strategy).items() if labels.get(name) != value]
    if differing:
        reason = f"was made with another {differing[0]}" if labels else "is damaged"
        log.warning("The saved cache %s %s, so its text is computed again.", path.name, reason)
        return None
    return Snapshot(tensors["tokens"].tolist(), tensors["kv"], tensors.get("scales"))


def is_snapshot(path: Path) -> bool:
    """Looks at the labels alone, which even a file that was cut short still has."""
    with path.open("rb") as file:
        return f'"format":"{FORMAT}"'.encode() in file.read(4096)
