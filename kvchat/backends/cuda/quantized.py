"""Reads quantised weights (see formats.py) inside a product. Four codes at a time, since unpacking limits the speed.

    level = scale * (code - zero) + offset

Tensor cores get the levels in float16, even in a bfloat16 model: codes become that by moving bytes alone. A single row
is faster without them, as int16 against the codes themselves.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from kvchat_weights.blocks import TABLE

from .ptx import dot_four, pick_bytes, subtract_in_pairs

TABLE_0, TABLE_1, TABLE_2, TABLE_3 = map(tl.constexpr, (TABLE.view(np.uint8) ^ 128).view(np.uint32).tolist())


class Runs(NamedTuple):
    """What one step of a product reads: a few runs of some outputs, from the planes of a Quantized."""

    codes: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    steps: tl.tensor
    offsets: tl.tensor
    offset_steps: tl.tensor
    outputs: tl.tensor  # [outputs, 1]
    first: tl.tensor


class Layout(NamedTuple):
    """What the compiler knows of them."""

    bits: int
    has_table: bool
    runs_in_row: int
    runs_in_group: int
    runs_in_step: int
    is_whole: bool  # no step reaches past the end of a row
    one_run_a_thread: bool


@triton.jit
def load_levels(runs: Runs, dtype: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[outputs, runs * 32], with each half of a run in the order that prepare_kernel() gives the inputs."""
    words = tl.join(_load_codes(runs, 0, LAYOUT), _load_codes(runs, 1, LAYOUT))
    words = tl.permute(words, (0, 1, 3, 2))  # [outputs, runs, half, word]
    if runs.zeros is None:
        zero = tl.full((1, 1, 1, 1), 1024 + _fixed_zero(runs.offsets is not None, LAYOUT), tl.float16)
        levels = subtract_in_pairs(_as_float16(words, 0x64), zero)
    else:
        zero = _load_by_run(runs.zeros, runs, LAYOUT, LAYOUT.runs_in_group).to(tl.uint16) | 0x5400
        levels = subtract_in_pairs(_as_float16(words << 4, 0x54), zero.to(tl.float16, bitcast=True)[:, :, None, None])
    scale = _factor(runs.scales, runs.steps, runs, 0, dtype, LAYOUT)[:, :, None]
    if LAYOUT.bits == 6:  # each half has its own step
        second_scale = _factor(runs.scales, runs.steps, runs, 1, dtype, LAYOUT)[:, :, None]
        scale = tl.where(tl.arange(0, 2) == 0, scale, second_scale)
    levels = levels.to(dtype) * scale[:, :, :, None]
    if runs.offsets is not None:
        levels += _factor(runs.offsets, runs.offset_steps, runs, 0, dtype, LAYOUT)[:, :, None, None]
    return tl.reshape(levels, (levels.shape[0], LAYOUT.runs_in_step * 32))


@triton.jit
def multiply_codes(runs: Runs, row: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """[outputs, runs]: each run's levels times a row of int16, as prepare_kernel() lays it out."""
    pairs = row.to(tl.pointer_type(tl.int32))
    QUARTER: tl.constexpr = 4 * LAYOUT.runs_in_row
    if runs.zeros is None:
        zero = _fixed_zero(runs.offsets is not None, LAYOUT)
    else:
        zero = _load_by_run(runs.zeros, runs, LAYOUT, LAYOUT.runs_in_group).to(tl.float32) * 0.0625
    total = 0.0
    products = 0
    inputs = 0
    for half in tl.static_range(2):
        first = _load_words(pairs + 2 * half * QUARTER, runs, 4, LAYOUT)
        second = _load_words(pairs + (2 * half + 1) * QUARTER, runs, 4, LAYOUT)
        products = dot_four(_load_codes(runs, half, LAYOUT), first, second, products)
        inputs = dot_four(0x01010101, first, second, inputs)
        if half == 1 or LAYOUT.bits == 6:
            input_sum = tl.sum(inputs, 2).to(tl.float32)
            scale = _factor(runs.scales, runs.steps, runs, half, tl.float32, LAYOUT)
            total += scale * (tl.sum(products, 2).to(tl.float32) - zero * input_sum)
            if runs.offsets is not None:
                total += _factor(runs.offsets, runs.offset_steps, runs, half, tl.float32, LAYOUT) * input_sum
            products = 0
            inputs = 0
    return total


@triton.jit
def _load_codes(runs: Runs, HALF: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[outputs, runs, 4]: 16 codes of each run, one in each byte. A table's codes become 128 more than its entries."""
    BITS: tl.constexpr = LAYOUT.bits  # and so many words hold a run
    codes = runs.codes.to(tl.pointer_type(tl.uint32))
    rows = codes + runs.outputs * (LAYOUT.runs_in_row * BITS)
    if BITS == 8:
        words = _load_words(rows + 4 * HALF, runs, BITS, LAYOUT)
    elif BITS == 4 or not LAYOUT.one_run_a_thread:
        words = _load_words(rows, runs, BITS, LAYOUT)
    else:  # such a run is not aligned for one load, so Triton would share it among threads
        even = tl.join(_load_by_run(codes, runs, LAYOUT, 1, BITS), _load_by_run(codes + 2, runs, LAYOUT, 1, BITS))
        odd = tl.join(_load_by_run(codes + 1, runs, LAYOUT, 1, BITS), _load_by_run(codes + 3, runs, LAYOUT, 1, BITS))
        words = tl.reshape(tl.join(even, odd), (even.shape[0], LAYOUT.runs_in_step, 4))
    if BITS < 8:
        words = (words >> 4 * HALF) & 0x0F0F0F0F
    if BITS == 5 or BITS == 6:
        high = _load_by_run(codes + 4 + HALF * (BITS - 5), runs, LAYOUT, 1, BITS)[:, :, None]
        shift = ((4 * HALF + tl.arange(0, 4)) * (BITS - 4) % 8).to(tl.uint32)
        words |= ((high >> shift) & (0x01010101 if BITS == 5 else 0x03030303)) << 4
    if LAYOUT.has_table:
        nibbles = pick_bytes(0, words | words >> 4, 0x64)
        below_8 = pick_bytes(TABLE_0, TABLE_1, nibbles & 0x7777)
        from_8 = pick_bytes(TABLE_2, TABLE_3, nibbles & 0x7777)
        words = pick_bytes(below_8, from_8, nibbles >> 1 & 0x4444 | 0x3210)
    return words


@triton.jit
def _load_words(rows: tl.tensor, runs: Runs, STRIDE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """[rows, runs, 4]. Given three dimensions to load, Triton would give neighbouring threads different rows."""
    word = tl.arange(0, 4 * LAYOUT.runs_in_step)[None, :]
    run = runs.first + word // 4
    words = tl.load(rows + run * STRIDE + word % 4, mask=(run < LAYOUT.runs_in_row) | LAYOUT.is_whole, other=0)
    return tl.reshape(words, (words.shape[0], LAYOUT.runs_in_step, 4))


@triton.jit
def _load_by_run(
    plane: tl.tensor, runs: Runs, LAYOUT: tl.constexpr, SHARED_BY: tl.constexpr, STRIDE: tl.constexpr = 1
) -> tl.tensor:
    """[outputs, runs]"""
    ENTRIES: tl.constexpr = (LAYOUT.runs_in_row + SHARED_BY - 1) // SHARED_BY
    run = runs.first + tl.arange(0, LAYOUT.runs_in_step)[None, :]
    entry = runs.outputs * ENTRIES + (run if SHARED_BY == 1 else run // SHARED_BY)
    present = tl.broadcast_to((run < LAYOUT.runs_in_row) | LAYOUT.is_whole, entry.shape)
    if LAYOUT.one_run_a_thread:  # in one dimension, each entry goes to the thread that has the run's codes
        return tl.reshape(tl.load(plane + tl.ravel(entry * STRIDE), mask=tl.ravel(present), other=0), entry.shape)
    return tl.load(plane + entry * STRIDE, mask=present, other=0)


@triton.jit
def _factor(
    by_group: tl.tensor, steps: tl.tensor, runs: Runs, HALF: tl.constexpr, dtype: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    """A scale or an offset."""
    factor = _load_by_run(by_group, runs, LAYOUT, LAYOUT.runs_in_group).to(dtype)
    if steps is not None:
        STEPS: tl.constexpr = 2 if LAYOUT.bits == 6 else 1
        factor *= _load_by_run(steps + HALF % STEPS, runs, LAYOUT, 1, STEPS).to(dtype)
    return factor


@triton.constexpr_function
def _fixed_zero(has_offsets: bool, layout: Layout) -> int:
    if has_offsets:
        return 0
    return 128 if layout.has_table else 2 ** (layout.bits - 1)


@triton.jit
def _as_float16(words: tl.tensor, HIGH_BYTE: tl.constexpr) -> tl.tensor:
    """[outputs, runs, 2, 16]. Under 0x64 a byte b gives 1024 + b, and under 0x54 it gives 64 + b / 16."""
    pairs = tl.join(pick_bytes(HIGH_BYTE, words, 0x0504), pick_bytes(HIGH_BYTE, words, 0x0706))
    pairs = tl.permute(pairs, (0, 1, 2, 4, 3))  # so that each thread of a tensor core needs a word of its own
    numbers = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)
    return tl.reshape(numbers, (words.shape[0], words.shape[1], 2, 16))
