"""A snapshot as a file, which is used only under the conditions that it was computed in.

Format version 4 is safetensors, whose labels say what the numbers depend on. Its tensors:

    tokens               int64
    layer N/kv           [rows, 2, KV heads, head_dim] in the cache's type; the rows end with the text
    layer N/scales       if that type is quantised
    group N/NAME         a strategy's state
    recurrent/lengths    int64, ascending: the points at which the recurrent layers' state was kept
    recurrent/states     float32 [lengths, floats]: each layer's in turn, as its spec in config.py says
    recurrent/journal    float32 [tokens, floats]: each layer's inputs, for the tokens that follow the last state
    earliest truncation  int64 [1]
    cut                  present if the sequence `is_cut`
    built in             present if the snapshot `is_by_built_in`

Versions 1 and 2 have one `kv` and `scales` for all layers, with the layer as second axis. In version 2 any other
tensors are the one group's state. Up to version 3, survivors are [layers, heads, slots], since all heads had as many.
"""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvchat.core.formats import QUANTIZATION_VERSION
from kvchat.models.identity import identify
from kvchat.system.tensor_file import read_tensors, write_tensors
from kvchat.system.tensor_header import KV_CACHE_FORMAT
from kvchat_weights import Checkpoint
from kvchat_weights.arrays import Numpy

from .config_digest import config_digest
from .placement import Placement
from .snapshot import LayerRows, Snapshot, computes_alike, restorable

log = logging.getLogger(__name__)

VERSION = "4"
_RECURRENT = "recurrent/"


def conditions_of(checkpoint: Checkpoint, strategy: Placement, weights_name: str = "") -> dict[str, str]:
    """All that a text's keys and values depend on, under the model's own attention."""
    model = strategy.model
    weights = model.quantize
    if weights in ("q8", "q4"):
        weights += f" version {QUANTIZATION_VERSION}"
    return {
        "model": f"{weights_name or identify(checkpoint.tensors).name}-{config_digest(checkpoint.config)}",
        "quantisation": f"{weights}, computed in {model.backend.precision}",
        "cache type": strategy.kv_dtype,
    }


def as_tensors(saved: Snapshot) -> dict[str, Numpy]:
    tensors: dict[str, Numpy] = {
        "tokens": np.array(saved.tokens, dtype=np.int64),
        "earliest truncation": np.array([saved.earliest_truncation], dtype=np.int64),
    }
    marks = {"cut": saved.is_cut, "built in": saved.is_by_built_in}
    tensors |= {name: np.ones(1, dtype=np.int64) for name, is_set in marks.items() if is_set}
    for layer, rows in saved.layers.items():
        tensors |= {f"layer {layer}/{name}": part for name, part in rows.as_arrays().items()}
    for group, state in saved.states.items():
        tensors |= {f"group {group}/{name}": array for name, array in state.items()}
    return tensors | {_RECURRENT + name: array for name, array in saved.recurrent.items()}


def write(path: Path, saved: Snapshot, checkpoint: Checkpoint, strategy: Placement) -> None:
    labels = {"format": KV_CACHE_FORMAT, "version": VERSION, "mask": saved.mask}
    write_tensors(path, as_tensors(saved), labels | conditions_of(checkpoint, strategy))


def read(path: Path, checkpoint: Checkpoint, strategy: Placement) -> Snapshot | None:
    """None, with a notice, if the file is of no use to this model and strategy."""
    tensors, labels = read_tensors(path) or ({}, {})
    reader = _READERS.get(labels.get("version", ""))
    problem = "was made with another version" if labels else "is damaged"
    if reader:
        saved = reader(tensors, labels.get("mask", ""))
        problem = _mismatch(saved, labels, checkpoint, strategy)
        if not problem:
            return saved
    log.warning("The saved cache %s %s, so its text is computed again.", path.name, problem)
    return None


def _mismatch(saved: Snapshot, labels: dict[str, str], checkpoint: Checkpoint, strategy: Placement) -> str:
    conditions = conditions_of(checkpoint, strategy)
    differing = [name for name, value in conditions.items() if labels.get(name) != value]
    if differing:
        return f"was made with another {differing[0]}"
    if not computes_alike(strategy, saved.mask, saved.tokens):
        return "has forgotten other tokens than this strategy may" if saved.states else "was made with another mask"
    return "" if restorable(strategy, saved) else "lacks rows that this cache would need, or does not fit in it"


def from_tensors(tensors: dict[str, Numpy], mask: str) -> Snapshot:
    layers = _numbered(tensors, "layer")
    return Snapshot(
        tokens=tensors["tokens"].tolist(),
        layers={number: LayerRows.from_arrays(own) for number, own in layers.items()},
        states=_numbered(tensors, "group"),
        mask=mask,
        earliest_truncation=int(tensors["earliest truncation"][0]),
        is_cut="cut" in tensors,
        is_by_built_in="built in" in tensors,
        recurrent={name.removeprefix(_RECURRENT): own for name, own in tensors.items() if name.startswith(_RECURRENT)},
    )


def _numbered(tensors: dict[str, Numpy], kind: str) -> dict[int, dict[str, Numpy]]:
    found: dict[int, dict[str, Numpy]] = {}
    for path, tensor in tensors.items():
        if path.startswith(f"{kind} "):
            number, _, name = path.removeprefix(f"{kind} ").partition("/")
            found.setdefault(int(number), {})[name] = tensor
    return found


def _from_version_3(tensors: dict[str, Numpy], mask: str) -> Snapshot:
    saved = from_tensors(tensors, mask)
    return replace(saved, states={group: _with_ragged_survivors(state) for group, state in saved.states.items()})


def _with_ragged_survivors(state: dict[str, Numpy]) -> dict[str, Numpy]:
    if "evicted at" not in state:
        return state
    layers, heads, slots = state["indices"].shape
    return state | {
        "counts": np.full(layers * heads, slots),
        "indices": state["indices"].ravel().astype(np.int32),
        "positions": state["positions"].ravel().astype(np.int32),
        "protected": np.array([len(state["originals"])]),
        "history": np.empty(0, dtype=np.int64),
    }


def _from_version_2(tensors: dict[str, Numpy], mask: str) -> Snapshot:
    kv = tensors["kv"]
    scales = tensors.get("scales")
    state = {name: tensor for name, tensor in tensors.items() if name not in ("tokens", "kv", "scales", "cut")}
    return Snapshot(
        tokens=tensors["tokens"].tolist(),
        layers={at: LayerRows(kv[:, at], None if scales is None else scales[:, at]) for at in range(kv.shape[1])},
        states={0: _with_ragged_survivors(state)} if state else {},
        mask=mask,
        is_cut="cut" in tensors,
    )


_READERS = {"1": _from_version_2, "2": _from_version_2, "3": _from_version_3, VERSION: from_tensors}
