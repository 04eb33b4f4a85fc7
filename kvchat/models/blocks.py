"""Moves GGUF's blocks into the back ends' formats. Bits change places, and no value changes. It needs no torch."""

from collections.abc import Iterable

import numpy as np

from kvchat.core.formats import PANEL, RUN, Format, Packed, into_panels
from kvchat_weights.arrays import Numpy
from kvchat_weights.blocks import Blocks, BlockType
from kvchat_weights.tensors import Tensors

_ROWS_AT_A_TIME = 16 * PANEL  # so that the work stays in the processor's cache


def block_format(kind: BlockType) -> Format:
    return Format(kind.bits, kind.weights, kind.coding)


def pack_blocks(tensors: Tensors, name: str, rows: range) -> Packed:
    starts = range(rows.start, rows.stop, _ROWS_AT_A_TIME)
    return pack_pieces(tensors.blocks(name, slice(start, min(start + _ROWS_AT_A_TIME, rows.stop))) for start in starts)


def pack_pieces(pieces: Iterable[Blocks]) -> Packed:
    """Consecutive rows of one matrix. All but the last piece fill whole panels."""
    panels: dict[str, list[Numpy]] = {}
    outputs = 0
    for piece in pieces:
        for name, plane in _planes(piece).items():
            if plane is not None:
                panels.setdefault(name, []).append(into_panels(name, plane))
        outputs += len(piece.codes)
    joined = {name: np.concatenate(own) for name, own in panels.items()}
    return Packed(block_format(piece.type), outputs, piece.codes.shape[1], joined, balance=None)


def _planes(piece: Blocks) -> dict[str, Numpy | None]:
    """As formats.py describes."""
    format = block_format(piece.type)
    rows = len(piece.codes)
    steps, offset_steps = piece.steps, piece.offset_steps
    if piece.points is not None and steps is not None:
        low_bytes = piece.points.astype(np.uint8).view(np.uint32).reshape(-1, format.low_bits)
        codes = np.hstack((low_bytes, _packed_codes(piece.codes, 0, 1)))
        high_bits = (piece.points >> 8).reshape(*steps.shape, -1)
        steps = steps >> 1
        for index in range(count := high_bits.shape[2]):
            steps |= high_bits[..., index].astype(np.int8) << 4 + index * 4 // count
    elif format.bits == 8:
        codes = piece.codes
    else:
        codes = _packed_codes(piece.codes, format.low_bits, format.bits - format.low_bits)
    if format.has_short_steps and steps is not None and offset_steps is not None:
        steps, offset_steps = steps | offset_steps << 4, None
    factors = {"scales": piece.scales, "steps": steps, "offsets": piece.offsets, "offset_steps": offset_steps}
    return {"codes": codes.reshape(rows, -1)} | factors


def _packed_codes(codes: Numpy, low_bits: int, high_bits: int) -> Numpy:
    """[runs, words]. Four codes move at once, as a word."""
    words = np.ascontiguousarray(codes.view(np.uint32).reshape(-1, RUN // 4).T)  # [a run's words, runs]
    packed = np.zeros((low_bits + high_bits, words.shape[1]), dtype=np.uint32)
    low_mask = 0x01010101 * ((1 << low_bits) - 1)
    for index, word in enumerate(words):
        if low_bits:
            packed[index % low_bits] |= (word & low_mask) << index // low_bits * low_bits
        if high_bits:
            place = index * high_bits
            packed[low_bits + place // 8] |= (word & (0xFFFFFFFF ^ low_mask)) >> low_bits << place % 8
    return packed.T
