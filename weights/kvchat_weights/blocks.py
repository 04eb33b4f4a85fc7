"""GGUF's quantised types, taken apart into one form that holds them all without rounding.

    weight = scale * step * level + offset * offset_step

A block of 32 or 256 weights has one scale, and perhaps an offset. Only blocks of 256 have steps, one for each 32
weights, or each 16 with 6 bits. The level is the code if there is an offset, TABLE[code] in the IQ types, and
otherwise the code less half its range.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import Numpy

TABLE = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], dtype=np.int8)

_Planes = dict[str, Numpy]


class Blocks(NamedTuple):
    """Some rows of a matrix. Each array has a row for each of them."""

    type: "BlockType"
    codes: Numpy  # uint8
    scales: Numpy  # float16
    steps: Numpy | None = None  # int8
    offsets: Numpy | None = None  # float16
    offset_steps: Numpy | None = None  # int8

    @np.errstate(invalid="ignore")
    def values(self) -> Numpy:
        """The weights, in float32. kvchat's Quantized.levels() is the same formula in torch, for packed codes."""

        def for_each_weight(by_block: Numpy, steps: Numpy | None) -> Numpy:
            factors = by_block.astype(np.float32)
            if steps is not None:
                factors = factors.repeat(steps.shape[1] // factors.shape[1], axis=1) * steps
            return factors.repeat(self.codes.shape[1] // factors.shape[1], axis=1)

        scales = for_each_weight(self.scales, self.steps)
        weights: Numpy
        if self.offsets is not None:
            weights = scales * self.codes + for_each_weight(self.offsets, self.offset_steps)
        elif self.type.uses_table:
            weights = scales * TABLE[self.codes]
        else:
            weights = scales * (self.codes.astype(np.int16) - (1 << self.type.bits - 1))
        return weights


class BlockType(NamedTuple):
    bits: int
    weights: int  # in a block
    field_bytes: tuple[int, ...]  # in the order of the parameters of `take_apart`
    take_apart: Callable[..., _Planes]
    uses_table: bool = False

    @property
    def nbytes(self) -> int:
        return sum(self.field_bytes)

    def decode(self, rows: Numpy) -> Blocks:
        """From uint8 [rows, bytes of a row]."""
        fields = np.split(rows.reshape(-1, self.nbytes), np.cumsum(self.field_bytes[:-1]), axis=1)
        planes = self.take_apart(*map(np.ascontiguousarray, fields))
        return Blocks(self, **{name: plane.reshape(len(rows), -1) for name, plane in planes.items()})


def _unpacked(field: Numpy, bits: int, run: int) -> Numpy:
    """[blocks, numbers]. Each run of bytes gives all its lowest bits first, then the next higher ones, and so on."""
    runs = field.reshape(-1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    numbers: Numpy = (runs >> shifts) & (1 << bits) - 1
    return numbers.reshape(len(field), -1)


def _q8_0(scale: Numpy, signed: Numpy) -> _Planes:
    return {"codes": signed ^ 0x80, "scales": scale.view(np.float16)}


def _q4_0(scale: Numpy, low: Numpy) -> _Planes:
    return {"codes": _unpacked(low, 4, run=16), "scales": scale.view(np.float16)}


def _q4_1(scale: Numpy, offset: Numpy, low: Numpy) -> _Planes:
    return _q4_0(scale, low) | {"offsets": offset.view(np.float16)}


def _q5_0(scale: Numpy, high: Numpy, low: Numpy) -> _Planes:
    planes = _q4_0(scale, low)
    planes["codes"] |= np.unpackbits(high, axis=1, bitorder="little") * 16
    return planes


def _q5_1(scale: Numpy, offset: Numpy, high: Numpy, low: Numpy) -> _Planes:
    return _q5_0(scale, high, low) | {"offsets": offset.view(np.float16)}


def _q4_k(scale: Numpy, minimum: Numpy, packed_steps: Numpy, low: Numpy) -> _Planes:
    """Steps have 6 bits. The first four of each kind have a byte, whose spare bits top the nibbles of the last four."""
    first, first_offset, nibbles = np.split(packed_steps, 3, axis=1)
    steps = np.hstack((first & 63, (nibbles & 15) | (first >> 6) * 16))
    offset_steps = np.hstack((first_offset & 63, (nibbles >> 4) | (first_offset >> 6) * 16))
    return {
        "codes": _unpacked(low, 4, run=32),
        "scales": scale.view(np.float16),
        "steps": steps.view(np.int8),
        "offsets": -minimum.view(np.float16),
        "offset_steps": offset_steps.view(np.int8),
    }


def _q5_k(scale: Numpy, minimum: Numpy, packed_steps: Numpy, high: Numpy, low: Numpy) -> _Planes:
    planes = _q4_k(scale, minimum, packed_steps, low)
    planes["codes"] |= _unpacked(high, 1, run=32) * 16
    return planes


def _q6_k(low: Numpy, high: Numpy, steps: Numpy, scale: Numpy) -> _Planes:
    codes = _unpacked(low, 4, run=64) | _unpacked(high, 2, run=32) * 16
    return {"codes": codes, "scales": scale.view(np.float16), "steps": steps.view(np.int8)}


def _iq4_xs(scale: Numpy, high_steps: Numpy, low_steps: Numpy, low: Numpy) -> _Planes:
    steps = _unpacked(low_steps, 4, run=1) | _unpacked(high_steps, 2, run=1) * 16
    return _q4_0(scale, low) | {"steps": steps.view(np.int8) - 32}


BLOCK_TYPES = {
    "Q8_0": BlockType(8, 32, (2, 32), _q8_0),
    "Q4_0": BlockType(4, 32, (2, 16), _q4_0),
    "Q4_1": BlockType(4, 32, (2, 2, 16), _q4_1),
    "Q5_0": BlockType(5, 32, (2, 4, 16), _q5_0),
    "Q5_1": BlockType(5, 32, (2, 2, 4, 16), _q5_1),
    "Q4_K": BlockType(4, 256, (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(5, 256, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(6, 256, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(4, 32, (2, 16), _q4_0, uses_table=True),
    "IQ4_XS": BlockType(4, 256, (2, 2, 4, 128), _iq4_xs, uses_table=True),
}
