"""GGUF's quantised types, taken apart into one form that holds them all without rounding.

    weight = scale * step * level + offset * offset_step

A block of 32 or 256 weights has one scale, and perhaps an offset. Only blocks of 256 have steps, one for each 16 or 32
weights. The level is the code if there is an offset, its entry in the type's codebook if there is one, and otherwise
the code less half its range.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import BF16, Numpy, convert
from .codebooks import codebook

_Planes = dict[str, Numpy]


class Blocks(NamedTuple):
    """Some rows of a matrix. Each array has a row for each of them."""

    type: "BlockType"
    codes: Numpy  # uint8. With a grid, they are only the signs
    scales: Numpy  # float16, or in MXFP4 bfloat16
    steps: Numpy | None = None  # int8
    offsets: Numpy | None = None  # float16
    offset_steps: Numpy | None = None  # int8
    points: Numpy | None = None  # uint16: the point of the grid, for each 4 or 8 weights

    @np.errstate(invalid="ignore", over="ignore")
    def values(self) -> Numpy:
        """The weights, in float32. kvchat's Quantized.levels() is the same formula in torch, for packed codes."""

        def for_each_weight(by_block: Numpy, steps: Numpy | None) -> Numpy:
            factors = convert(by_block, np.float32)
            if steps is not None:
                factors = factors.repeat(steps.shape[1] // factors.shape[1], axis=1) * steps
            return factors.repeat(self.codes.shape[1] // factors.shape[1], axis=1)

        scales = for_each_weight(self.scales, self.steps)
        weights: Numpy
        if self.offsets is not None:
            weights = scales * self.codes + for_each_weight(self.offsets, self.offset_steps)
        elif book := codebook(self.type.coding):
            codes = self.codes if book.grid is None else book.grid[self.points].reshape(scales.shape) | self.codes << 3
            weights = scales * book.unit * book.levels[codes]
        else:
            weights = scales * (self.codes.astype(np.int16) - (1 << self.type.bits - 1))
        return weights


class BlockType(NamedTuple):
    bits: int
    weights: int  # in a block
    field_bytes: tuple[int, ...]  # in the order of the parameters of `take_apart`
    take_apart: Callable[..., _Planes]
    coding: str = "linear"  # or the name of a codebook

    @property
    def nbytes(self) -> int:
        return sum(self.field_bytes)

    @property
    def bytes_per_weight(self) -> float:
        return self.nbytes / self.weights

    def decode(self, rows: Numpy) -> Blocks:
        """From uint8 [rows, bytes of a row]."""
        fields = np.split(rows.reshape(-1, self.nbytes), np.cumsum(self.field_bytes[:-1]), axis=1)
        planes = self.take_apart(*map(np.ascontiguousarray, fields))
        return Blocks(self, **{name: plane.reshape(len(rows), -1) for name, plane in planes.items()})


def _unpacked(field: Numpy, bits: int, run: int) -> Numpy:
    """[blocks, numbers]. Each run of bytes gives all its lowest bits first, then the next higher ones, and so on."""
    word = np.dtype(f"u{min(run, 8)}")  # the bytes of a word move at once
    runs = field.view(word).reshape(-1, run // word.itemsize)
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * word.itemsize)
    numbers = np.stack([runs >> shift & mask for shift in range(0, 8, bits)], axis=1)
    return numbers.view(np.uint8).reshape(len(field), -1)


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


def _q2_k(steps: Numpy, low: Numpy, scale: Numpy, minimum: Numpy) -> _Planes:
    return {
        "codes": _unpacked(low, 2, run=32),
        "scales": scale.view(np.float16),
        "steps": (steps & 15).view(np.int8),
        "offsets": -minimum.view(np.float16),
        "offset_steps": (steps >> 4).view(np.int8),
    }


def _q3_k(high: Numpy, low: Numpy, low_steps: Numpy, high_steps: Numpy, scale: Numpy) -> _Planes:
    codes = _unpacked(low, 2, run=32) | _unpacked(high, 1, run=32) * 4
    steps = _unpacked(low_steps, 4, run=8) | _unpacked(high_steps, 2, run=4) * 16
    return {"codes": codes, "scales": scale.view(np.float16), "steps": steps.view(np.int8) - 32}


# For each exponent. They are halved, since the codebook holds twice the levels, so that those are whole.
_MXFP4_SCALES = convert(np.ldexp(np.float32(0.5), np.arange(-127, 129)), BF16)


def _mxfp4(exponent: Numpy, low: Numpy) -> _Planes:
    return {"codes": _unpacked(low, 4, run=16), "scales": _MXFP4_SCALES.take(exponent)}


def _mxfp4_in_pairs(exponent: Numpy, pairs: Numpy) -> _Planes:
    """As safetensors have it: each byte holds two neighbours."""
    both = pairs.astype(np.uint16)
    return {"codes": ((both | both << 4) & 0x0F0F).view(np.uint8), "scales": _MXFP4_SCALES.take(exponent)}


def _on_grid(scale: Numpy, points: Numpy, signs: Numpy, steps: Numpy) -> _Planes:
    return {
        "codes": np.unpackbits(signs, axis=1, bitorder="little"),
        "scales": scale.view(np.float16),
        "steps": (2 * steps + 1).astype(np.int8),
        "points": points.astype(np.uint16),
    }


def _eight_signs(seven: Numpy) -> Numpy:
    """The eighth makes the number of negative weights even."""
    signs = seven.astype(np.uint8)
    whole: Numpy = signs | np.bitwise_count(signs) << 7
    return whole


def _on_smallest_grid(scale: Numpy, points: Numpy, words: Numpy) -> _Planes:
    """For each 32 weights, a word holds four times seven signs and then the step."""
    seven = words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127
    return _on_grid(scale, points, _eight_signs(seven.reshape(len(words), -1)), words >> 28)


def _iq2_xxs(scale: Numpy, in_turn: Numpy) -> _Planes:
    words = in_turn.view(np.uint32)
    return _on_smallest_grid(scale, words[:, ::2].copy().view(np.uint8), words[:, 1::2])


def _iq3_xxs(scale: Numpy, points: Numpy, words: Numpy) -> _Planes:
    return _on_smallest_grid(scale, points, words.view(np.uint32))


def _iq2_xs(scale: Numpy, points_and_signs: Numpy, steps: Numpy) -> _Planes:
    both = points_and_signs.view(np.uint16)
    return _on_grid(scale, both & 511, _eight_signs(both >> 9), _unpacked(steps, 4, run=1))


def _iq2_s(scale: Numpy, low: Numpy, signs: Numpy, high: Numpy, steps: Numpy) -> _Planes:
    points = low | _unpacked(high, 2, run=1).astype(np.uint16) << 8
    return _on_grid(scale, points, signs, _unpacked(steps, 4, run=1))


def _iq3_s(scale: Numpy, low: Numpy, high: Numpy, signs: Numpy, steps: Numpy) -> _Planes:
    """Each step is given twice, once for each 16 weights, as the other large grids have them."""
    points = low | _unpacked(high, 1, run=1).astype(np.uint16) << 8
    return _on_grid(scale, points, signs, _unpacked(steps, 4, run=1).repeat(2, axis=1))


BLOCK_TYPES = {
    "Q8_0": BlockType(8, 32, (2, 32), _q8_0),
    "Q4_0": BlockType(4, 32, (2, 16), _q4_0),
    "Q4_1": BlockType(4, 32, (2, 2, 16), _q4_1),
    "Q5_0": BlockType(5, 32, (2, 4, 16), _q5_0),
    "Q5_1": BlockType(5, 32, (2, 2, 4, 16), _q5_1),
    "Q4_K": BlockType(4, 256, (2, 2, 12, 128), _q4_k),
    "Q5_K": BlockType(5, 256, (2, 2, 12, 32, 128), _q5_k),
    "Q6_K": BlockType(6, 256, (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType(4, 32, (2, 16), _q4_0, coding="iq4"),
    "IQ4_XS": BlockType(4, 256, (2, 2, 4, 128), _iq4_xs, coding="iq4"),
    "MXFP4": BlockType(4, 32, (1, 16), _mxfp4, coding="mxfp4"),
    "Q3_K": BlockType(3, 256, (32, 64, 8, 4, 2), _q3_k),
    "Q2_K": BlockType(2, 256, (16, 64, 2, 2), _q2_k),
    "IQ3_S": BlockType(3, 256, (2, 64, 8, 32, 4), _iq3_s, coding="iq3_s"),
    "IQ3_XXS": BlockType(3, 256, (2, 64, 32), _iq3_xxs, coding="iq3_xxs"),
    "IQ2_S": BlockType(2, 256, (2, 32, 32, 8, 8), _iq2_s, coding="iq2_s"),
    "IQ2_XS": BlockType(2, 256, (2, 64, 8), _iq2_xs, coding="iq2_xs"),
    "IQ2_XXS": BlockType(2, 256, (2, 64), _iq2_xxs, coding="iq2_xxs"),
}
MXFP4_IN_PAIRS = BLOCK_TYPES["MXFP4"]._replace(take_apart=_mxfp4_in_pairs)
