"""Moves GGUF's blocks into the back ends' formats. Bits change places, and no value changes. It needs no torch."""

from collections.abc import Iterable

import numpy as np

from kvchat.core.formats import PANEL, RUN, Format, Packed, into_panels
from kvchat_weights.arrays import Numpy
from kvchat_weights.blocks import Blocks, BlockType
from kvchat_weights.tensors import Tensors

_ROWS_AT_A_TIME = 16 * PANEL  # so that the work stays in the processor's cache


def block_format(kind: BlockType) -> Format:
    return Format(kind.bits, kind.weights, "table" if kind.uses_table else "linear")


def pack_blocks(tensors: Tensors, name: str, rows: range) -> Packed:
    starts = range(rows.start, rows.stop, _ROWS_AT_A_TIME)
    return pack_pieces(tensors.blocks(name, slice(start, min(start + _ROWS_AT_A_TIME, rows.stop))) for start in starts)


def pack_pieces(pieces: Iterable[Blocks]) -> Packed:
    """Consecutive rows of one matrix. All but the last piece fill whole panels."""
    panels: dict[str, list[Numpy]] = {}
    outputs = 0
    for piece in pieces:
        planes = piece._asdict() | {"codes": _packed_codes(piece.codes, piece.type.bits)}
        for name, plane in planes.items():
            if isinstance(plane, np.ndarray):
                panels.setdefault(name, []).append(into_panels(name, plane))
        outputs += len(piece.codes)
    joined = {name: np.concatenate(own) for name, own in panels.items()}
    return Packed(block_format(piece.type), outputs, piece.codes.shape[1], joined, balance=None)


def _packed_codes(codes: Numpy, bits: int) -> Numpy:
    """As formats.py describes. Four codes move at once, as a word."""
    if bits == 8:
        return codes
    words = np.ascontiguousarray(codes.view(np.uint32).reshape(-1, RUN // 4).T)  # [a run's words, runs]
    packed = np.zeros((bits, words.shape[1]), dtype=np.uint32)
    high_bits = bits - 4
    for index, word in enumerate(words):
        packed[index % 4] |= (word & 0x0F0F0F0F) << index // 4 * 4
        if high_bits:
            place = index * high_bits
            packed[4 + place // 8] |= ((word >> 4) & 0x0F0F0F0F) << place % 8
    return packed.T.reshape(len(codes), -1)
