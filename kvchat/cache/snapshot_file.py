"""A snapshot as a file, which is used only under the conditions that it was computed in.

Format version 2 is safetensors: `tokens`, int64, and `kv`, [slots, layers, 2, KV heads, head_dim] in the cache's
type; if that is quantised, `kv` has codes, and there are `scales`. After an eviction there are fewer slots than
tokens, the fields of Survivors, and any `queries`. The labels say what the numbers depend on.
Version 1 is the same without q4 and evictions.
"""

import hashlib
import logging
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kvchat.core.formats import QUANTIZATION_VERSION
from kvchat.models.identity import identify
from kvchat.system.tensor_file import read_tensors, write_tensors
from kvchat.system.tensor_header import KV_CACHE_FORMAT
from kvchat_weights import Checkpoint, Config

from .snapshot import Snapshot, mask_of
from .strategy import Strategy
from .survivors import Survivors

log = logging.getLogger(__name__)

VERSION = 2
_READABLE_VERSIONS = ("1", "2")
_ROPE_FIELDS_OF_VERSION_1 = ("factor", "trained", "turns", "truncate", "amplitude")


def _config_digest(config: Config) -> str:
    return hashlib.sha256(_spelled(config).encode()).hexdigest()[:16]


def _spelled(value: Any) -> str:
    """As repr() wrote it in version 1. A newer field is left out at its default, so that older files still match."""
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
        if survivors.is_cut:
            tensors["cut"] = np.ones(1, dtype=np.int64)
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
        survivors = Survivors(length, next_position, *arrays, is_cut="cut" in tensors)
    return Snapshot(tensors["tokens"].tolist(), tensors["kv"], tensors.get("scales"), survivors, tensors.get("queries"))
