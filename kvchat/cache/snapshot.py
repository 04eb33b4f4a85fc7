"""One sequence's keys and values outside any cache. They are held by layer, so they suit any groups and back end."""

import uuid
from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple

import numpy as np

from kvchat.backends.cache import KV_STORAGE, CacheGroup
from kvchat.core.kv_formats import KV_SCALES, dequantize_pairs, quantize_pairs
from kvchat_weights.arrays import Numpy, as_numpy, convert

from .appending import appending
from .class_path import is_class_path
from .placement import Placement
from .sequence import Sequence, Span

_PIECE = 256  # tokens at a time, so that converting them needs little memory
EXACT = "the model's own"


class LayerRows(NamedTuple):
    """A layer's rows, which end with the text. There are fewer than tokens if it has dropped some."""

    kv: Numpy  # [rows, 2, KV heads, head_dim], in the cache's type
    scales: Numpy | None  # only if `kv` holds quantised codes

    def part(self, start: int, stop: int | None = None) -> "LayerRows":
        return LayerRows(self.kv[start:stop], None if self.scales is None else self.scales[start:stop])

    def fill(self, rows: slice, content: Numpy, group: CacheGroup) -> None:
        """From rows as a cache gives them, with keys and values along the second axis."""
        if self.scales is not None:
            parts = quantize_pairs(np.moveaxis(content, 1, 0), group.dtype)
            content, self.scales[rows] = (np.moveaxis(part, 0, 1) for part in parts)
        self.kv[rows] = convert(content, self.kv.dtype)

    def content(self, group: CacheGroup) -> Numpy:
        """The inverse of fill()."""
        if self.scales is None:
            return self.kv
        pairs = dequantize_pairs(self.kv.swapaxes(0, 1), self.scales.swapaxes(0, 1), group.dtype, group.head_dim)
        return pairs.swapaxes(0, 1)

    def as_arrays(self) -> dict[str, Numpy]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Numpy]) -> "LayerRows":
        return cls(arrays["kv"], arrays.get("scales"))


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    layers: dict[int, LayerRows]
    states: dict[int, dict[str, Numpy]]  # by group, for those that export one
    mask: str
    earliest_truncation: int = 0
    is_cut: bool = False
    protected: int = 0
    is_by_built_in: bool = False  # no plugin has had a part in its rows
    recurrent: dict[str, Numpy] = field(default_factory=dict)  # as Checkpoints.as_arrays() gives it

    @property
    def nbytes(self) -> int:
        named = [*(rows.as_arrays() for rows in self.layers.values()), *self.states.values(), self.recurrent]
        return sum(part.nbytes for arrays in named for part in arrays.values())

    def first_row(self, layer: int) -> int:
        return len(self.tokens) - len(self.layers[layer].kv)

    def content(self, group: CacheGroup, start: int, stop: int) -> Numpy:
        """These positions, as Cache.write() takes them. Rows that a layer lacks are zeros."""
        kv, scales = _zeros(group, stop - start)
        for index, layer in enumerate(group.layers):
            first = self.first_row(layer)
            held = slice(max(start - first, 0), max(stop - first, 0))
            for target, source in zip((kv, scales), self.layers[layer]):
                if target is not None and source is not None:
                    target[max(first - start, 0) :, index] = source[held]
        return _pairs_second(kv, scales).content(group).swapaxes(1, 2)


def _zeros(group: CacheGroup, rows: int) -> tuple[Numpy, Numpy | None]:
    """Codes and scales, as [rows, layers, 2, KV heads, width]. Each layer is contiguous, as a file wants it."""
    layers, kv_heads = group.slot_shape
    heads = (layers, rows, 2, kv_heads)
    kv = np.zeros((*heads, group.stored_width), KV_STORAGE[group.dtype]).swapaxes(0, 1)
    if not group.is_quantized:
        return kv, None
    return kv, np.zeros((*heads, 1), KV_SCALES[group.dtype]).swapaxes(0, 1)


def _pairs_second(kv: Numpy, scales: Numpy | None) -> LayerRows:
    """A view of all layers' rows, with keys and values along the second axis."""
    return LayerRows(kv.swapaxes(1, 2), None if scales is None else scales.swapaxes(1, 2))


def _by_layer(group: CacheGroup, kv: Numpy, scales: Numpy | None) -> dict[int, LayerRows]:
    return {
        layer: LayerRows(kv[:, index], None if scales is None else scales[:, index])
        for index, layer in enumerate(group.layers)
    }


def blank_rows(group: CacheGroup, rows: int) -> dict[int, LayerRows]:
    return _by_layer(group, *_zeros(group, rows))


def blank_surplus(group: CacheGroup, rows: int) -> LayerRows:
    """For rows of single heads: [rows, 2, width]."""
    kv, scales = _zeros(replace(group, is_pool=True), rows)
    return LayerRows(kv[:, 0, :, 0], None if scales is None else scales[:, 0, :, 0])


# Which strategies can use one another's rows.


def _name_of_mask(strategy: Placement) -> str:
    options = [getattr(strategy, option.name) for option in fields(strategy)]
    # The name of a function, or a file.py:Class that is being edited, does not say what it computes.
    if is_class_path(strategy.name) or not all(isinstance(value, int | float | str | None) for value in options):
        return f"an object, {uuid.uuid4()}"
    return f"{strategy} holding {strategy.capacity}" if strategy.is_endless else str(strategy)


def _states_of(placements: list[Placement], sequence: Sequence) -> dict[int, dict[str, Numpy]]:
    states = [placement.export_state(sequence) for placement in placements]
    return {number: state for number, state in enumerate(states) if state}


def _mask_of(placements: list[Placement], sequence: Sequence, has_state: bool) -> str:
    """Names how the sequence's keys and values were computed."""
    is_plain = not has_state and all(placement.is_exact(sequence) for placement in placements)
    return EXACT if is_plain else _name_of_mask(placements[0])


def computes_alike(strategy: Placement, mask: str, tokens: list[int]) -> bool:
    if mask == EXACT:
        return strategy.is_exact(Sequence(seat=0, tokens=tokens))
    return mask == _name_of_mask(strategy)


def can_move(sequence: Sequence, source: list[Placement], target: list[Placement]) -> bool:
    """Whether the keys and values that the source has computed for it are right for the target."""
    first, second = source[0], target[0]
    mask = _mask_of(source, sequence, has_state=bool(_states_of(source, sequence)))
    masks_agree = computes_alike(second, mask, sequence.tokens)
    return first.model is second.model and first.kv_dtype == second.kv_dtype and masks_agree


# Taking and restoring.


def first_rows(placement: Placement, sequence: Sequence) -> dict[int, int]:
    """For each layer, the first position whose row is worth saving."""
    rows = dict.fromkeys(placement.cache_group.layers, placement.first_held(sequence))
    for layer, spec in placement.cache_group.layers.items():
        if spec.window and not placement.evicts:
            rows[layer] = max(rows[layer], sequence.earliest_truncation + 1 - spec.window)
    return rows


def size_of(placements: list[Placement], sequence: Sequence, length: int) -> int:
    """The bytes that take() would copy."""
    own = sequence.checkpoints
    total = own.saved_bytes(length, own.worth_saving(length, sequence.marks)) if own else 0
    for placement in placements:
        firsts = first_rows(placement, sequence).values()
        total += sum(length - first for first in firsts) * placement.cache_group.slot_bytes // len(firsts)
        total += placement.state_bytes(sequence)
    return total


def take(placements: list[Placement], sequence: Sequence, length: int | None = None) -> Snapshot:
    """Copies the first `length` tokens, or all. They must reach at least to the sequence's earliest truncation."""
    tokens = sequence.tokens[:length]
    assert len(tokens) >= sequence.earliest_truncation
    layers: dict[int, LayerRows] = {}
    for placement in placements:
        firsts = first_rows(placement, sequence)
        start = min(firsts.values())
        rows = read_rows(placement, sequence, start, len(tokens))
        layers |= {layer: rows[layer].part(first - start) for layer, first in firsts.items()}
    states = _states_of(placements, sequence.first(len(tokens)))
    mask = _mask_of(placements, sequence, has_state=bool(states))
    is_by_built_in = not (placements[0].is_plugin or placements[0].has_foreign_rows)
    own = sequence.checkpoints
    recurrent = own.as_arrays(sequence.seat, len(tokens), own.worth_saving(len(tokens), sequence.marks)) if own else {}
    facts = (sequence.earliest_truncation, sequence.is_cut, sequence.protected, is_by_built_in)
    return Snapshot(tokens, layers, states, mask, *facts, recurrent)


def read_rows(placement: Placement, sequence: Sequence, first: int, stop: int) -> dict[int, LayerRows]:
    kv, scales = _zeros(placement.cache_group, stop - first)
    for start in range(first, stop, _PIECE):
        runs = _joined(placement.extents(sequence, start, min(start + _PIECE, stop)))
        content = np.concatenate([as_numpy(placement.cache.fetch(run.start, run.stop)) for run in runs])
        piece = slice(start - first, start - first + _PIECE)
        _pairs_second(kv, scales).fill(piece, content.swapaxes(1, 2), placement.cache_group)
    return _by_layer(placement.cache_group, kv, scales)


def restorable(strategy: Placement, saved: Snapshot) -> int:
    """How many of its first tokens the strategy can take."""
    if saved.states:
        return len(saved.tokens) if len(saved.tokens) <= strategy.max_text_tokens else 0
    if saved.earliest_truncation and strategy.evicts:  # the first tokens may move back into a sliding window
        return 0
    length = min(len(saved.tokens), strategy.max_restored_tokens)
    return length if length >= saved.earliest_truncation else 0


def restore(placements: list[Placement], sequence: Sequence, saved: Snapshot) -> None:
    tokens = saved.tokens[: restorable(placements[0], saved)]
    if not tokens:
        return
    sequence.earliest_truncation = saved.earliest_truncation
    sequence.is_cut = saved.is_cut
    for number, state in saved.states.items():
        placements[number].import_state(sequence, state)
    for placement in placements:
        sequence.tokens[:] = tokens[: placement.first_held(sequence)]
        while len(sequence) < len(tokens):
            if not placement.room(sequence):
                if placement.compresses:  # that takes a trial, so the rest is left to be computed
                    break
                placement.make_room(sequence)
            start = len(sequence)
            piece = tokens[start : start + min(_PIECE, placement.room(sequence))]
            append([placement], Span(sequence, start, piece), saved)


def append(placements: list[Placement], span: Span, saved: Snapshot) -> None:
    """As a pass would, but with the snapshot's rows."""
    with appending(placements, [span]):
        for placement in placements:
            position = span.start
            for run in _joined(placement.extents(span.sequence, span.start, span.stop)):
                placement.cache.write(run.start, saved.content(placement.cache_group, position, position + len(run)))
                position += len(run)


def _joined(runs: list[range]) -> list[range]:
    """Merges adjacent runs of slots, so that each is copied in one call."""
    joined = runs[:1]
    for run in runs[1:]:
        if run.start == joined[-1].stop:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined
