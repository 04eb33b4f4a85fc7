"""One Triton product for exact and quantised weights, with the norm before it and the gate or the residual after it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.backends.torch_weights import Linear, Part
from kvchat.core.formats import RUN
from kvchat.core.quantized import Quantized, table

from .elementwise import Normed, add_norm, gated
from .overlap import prefetch_rows, wait_for_inputs
from .prepare import prepare
from .quantized import Layout, Runs, load_levels, multiply_codes
from .routing import Routes, rows_of_tile
from .splits import Gpu, is_last_to_arrive
from .tuning import FEW_ROWS, Tile


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor, norm: tl.tensor, row_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    steps: tl.tensor, offsets: tl.tensor, offset_steps: tl.tensor, grid: tl.tensor,
    choices: tl.tensor, order: tl.tensor, starts: tl.tensor,
    bias: tl.tensor, out: tl.tensor, parts: tl.tensor, arrivals: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, OUT_STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr, COPIES: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, STEPS_IN_RUN: tl.constexpr, LEVELS: tl.constexpr, UNIT: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ADDS: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK_M rows, BLOCK_N outputs, and one of SPLITS stretches of the inputs.

    It prefetches the weights of its first AHEAD inputs. With experts, the rows of a program are all of one, which has
    OUTPUTS outputs, and each row of `x` stands for COPIES.
    """
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = ((m < rows) | (BLOCK_M == 1))[:, None]
    expert = 0
    if choices is not None:
        wait_for_inputs(OVERLAPS)
        if BLOCK_M == 1:
            expert = tl.load(choices + tl.program_id(0))
        else:
            expert, m, live = rows_of_tile(order, starts, EXPERTS, BLOCK_M)
            if expert >= EXPERTS:
                return
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = tl.minimum(n, OUTPUTS - 1)
    if EXPERTS * OUTPUTS * INPUTS >= 2**31:
        n = n.to(tl.int64)
    if GATED:  # each output of the gate lies beside its partner
        n = n // 2 + n % 2 * (EXPERTS * OUTPUTS // 2)
    n += expert * (OUTPUTS // (1 + GATED))
    STEPS: tl.constexpr = (INPUTS + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K)
    IS_WHOLE: tl.constexpr = STEPS * SPLITS * BLOCK_K == INPUTS  # then no load needs a mask

    if AHEAD:
        start = tl.program_id(2) * (STEPS * BLOCK_K)
        if scales is None:
            prefetch_rows(weights, n, start, AHEAD, INPUTS)
        else:
            prefetch_rows(weights, n, start // 8 * BITS, AHEAD // 8 * BITS, INPUTS // 8 * BITS)
            prefetch_rows(scales, n, start // GROUP, AHEAD // GROUP, (INPUTS + GROUP - 1) // GROUP)
            prefetch_rows(zeros, n, start // GROUP, AHEAD // GROUP, (INPUTS + GROUP - 1) // GROUP)
    if choices is None:
        wait_for_inputs(OVERLAPS)

    IN_INTEGERS: tl.constexpr = x.dtype.element_ty == tl.int16
    LAYOUT: tl.constexpr = Layout(
        BITS, STEPS_IN_RUN, LEVELS, INPUTS // 32, GROUP // 32, BLOCK_K // 32, IS_WHOLE, IN_INTEGERS
    )
    PARTIAL_SUMS: tl.constexpr = BLOCK_K // (32 if IN_INTEGERS else 4)  # for one row; each stays in one thread
    total = tl.zeros((BLOCK_N, PARTIAL_SUMS if BLOCK_M == 1 else BLOCK_M), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for step in range(STEPS):
        block = tl.program_id(2) * STEPS + step
        runs = Runs(weights, scales, zeros, steps, offsets, offset_steps, grid, n[:, None], block * (BLOCK_K // 32))
        if IN_INTEGERS:
            total += multiply_codes(runs, x + tl.program_id(0) // COPIES * INPUTS, LAYOUT)
        else:
            k = block * BLOCK_K + tl.arange(0, BLOCK_K)
            if BLOCK_M == 1 and norm is not None:
                # A thread loads four float32 inputs. With eight weights, each tile would pass through shared memory.
                k = tl.max_contiguous(k, 4)
            present = (k[None, :] < INPUTS) | IS_WHOLE
            left = tl.load(x + m[:, None] // COPIES * INPUTS + k[None, :], mask=live & present, other=0.0)
            if scales is None:
                right = tl.load(weights + n[:, None] * INPUTS + k[None, :], mask=present, other=0.0)
            else:
                right = load_levels(runs, left.dtype, LAYOUT)
            if norm is not None:  # a whole row has the same divisor, so the division comes after the loop
                squares += left * left
                left *= tl.load(norm + k[None, :], mask=present, other=0.0)
            if BLOCK_M == 1:
                total += tl.sum(tl.reshape(right.to(tl.float32) * left.to(tl.float32), (BLOCK_N, PARTIAL_SUMS, 4)), 2)
            else:
                total = tl.dot(right, tl.trans(left.to(right.dtype)), total, input_precision="ieee")
    if BLOCK_M == 1:
        total = tl.sum(total, 1, keep_dims=True)
    total = tl.trans(total)  # [rows, outputs]
    square = tl.sum(squares, 1, keep_dims=True) if norm is not None else tl.zeros((BLOCK_M, 1), tl.float32)

    if SPLITS > 1:
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        # [tiles, SPLITS, BLOCK_M, a row's outputs and then its sum of squares]
        SIZE: tl.constexpr = BLOCK_M * (BLOCK_N + 4)
        first = parts + tile * (SPLITS * SIZE) + tl.arange(0, BLOCK_M)[:, None] * (BLOCK_N + 4)
        columns = tl.arange(0, BLOCK_N)[None, :]
        tl.store(first + tl.program_id(2) * SIZE + columns, total, mask=live)
        tl.store(first + tl.program_id(2) * SIZE + BLOCK_N, square, mask=live)
        if not is_last_to_arrive(arrivals + tile, SPLITS):
            return
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        square = tl.zeros((BLOCK_M, 1), tl.float32)
        for split in tl.static_range(SPLITS):
            total += tl.load(first + split * SIZE + columns, mask=live, other=0.0, cache_modifier=".cg")
            square += tl.load(first + split * SIZE + BLOCK_N, mask=live, other=0.0, cache_modifier=".cg")

    if norm is not None:
        total *= tl.rsqrt(square / INPUTS + eps)
    if row_scales is not None:
        total *= tl.load(row_scales + m[:, None] // COPIES, mask=live, other=0.0) * UNIT
    if bias is not None:
        total += tl.load(bias + n).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, BLOCK_N // 2, 2)))
        total = gated(gate, up, ACTIVATION)
    place = tl.program_id(1) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    to = out + m[:, None] * OUT_STRIDE + place
    inside = live & (place < OUTPUTS // (1 + GATED))
    if ADDS:
        total += tl.load(to, mask=inside, other=0.0)
    tl.store(to, total.to(out.dtype.element_ty), mask=inside)


class Operand(NamedTuple):
    """The rows as the kernel reads them."""

    x: Tensor
    norm: Tensor | None = None
    eps: float = 0.0
    row_scales: Tensor | None = None


def product(
    gpu: Gpu, source: Tensor | Normed, matrix: Linear, dtype: torch.dtype,
    residual: Tensor | None = None, gate: str | None = None, routes: Routes | None = None,
) -> Tensor:  # fmt: skip
    """Adds to `residual` in place. The result is float32.

    `gate` names an activation. The matrix then has one part, and the result is of `dtype`.
    With `routes` the result has a row for each choice. So has the source, or else one for each token.
    """
    is_gated = gate is not None
    x = source.x if isinstance(source, Normed) else source
    rows, experts = (len(routes.choices), routes.experts) if routes else (len(x), 1)
    widths = [part.outputs // experts // (1 + is_gated) for part in matrix]
    out = x.new_empty(rows, sum(widths), dtype=dtype if is_gated else torch.float32) if residual is None else residual
    if not rows:
        return out
    operands: dict[int, Operand] = {}  # parts with the same balance share one
    for part, own_out in zip(matrix, out.split(widths, dim=1)):
        tuning = gpu.tuning
        tile = tuning.expert_tile(rows, experts, part.is_quantized) if routes else tuning.tile(rows, part.is_quantized)
        assert tile, "this product is for cuBLAS"
        key = id(part.weight.balance) if isinstance(part.weight, Quantized) else 0
        if key not in operands:
            operands[key] = _operand(gpu, source, part.weight, tile, dtype, routes)
        _launch(gpu, tile, operands[key], part, own_out, gate, residual is not None, routes)
    return out


def _operand(
    gpu: Gpu, source: Tensor | Normed, weight: Tensor | Quantized, tile: Tile, dtype: torch.dtype, routes: Routes | None
) -> Operand:
    if isinstance(weight, Quantized):
        narrow = torch.int16 if tile.rows == 1 else torch.float16
        choices = routes.choices if routes and weight.has_many_balances else None
        rows, row_scales = prepare(gpu, source, weight, dtype if dtype == torch.float32 else narrow, choices)
        return Operand(rows, row_scales=row_scales)
    if not isinstance(source, Normed):
        return Operand(source.contiguous())
    if dtype == torch.float16 and tile.rows > 1:  # tensor cores would need the undivided row, which can overflow it
        return Operand(add_norm(gpu, source, None, dtype))
    return Operand(*source)


class Coding(NamedTuple):
    """The kernel's arguments from BITS to UNIT."""

    bits: int = 16
    group: int = 0
    steps_in_run: int = 1
    levels: int = 0
    unit: float = 1.0


def _weights(weight: Tensor | Quantized) -> tuple[list[Tensor | None], Coding]:
    """The kernel's arguments from `weights` to `grid`, and what they mean."""
    if isinstance(weight, Tensor):
        return [weight, *[None] * 6], Coding()
    format = weight.format
    coding = Coding(format.bits, format.group, RUN // format.step_width)
    if book := format.codebook:
        coding = coding._replace(levels=int.from_bytes(book.unsigned_levels.tobytes(), "little"), unit=book.unit)
    grid = table(format.coding, "grid", weight.codes.device) if format.has_grid else None
    return [weight.codes, weight.scales, weight.zeros, weight.steps, weight.offsets, weight.offset_steps, grid], coding


def _launch(
    gpu: Gpu, tile: Tile, operand: Operand, part: Part, out: Tensor, gate: str | None, adds: bool, routes: Routes | None
) -> None:
    rows = len(out)
    inputs = operand.x.shape[1]
    planes, coding = _weights(part.weight)
    experts = routes.experts if routes else 1
    outputs = part.outputs // experts
    row_tiles = min((rows + experts * (tile.rows - 1)) // tile.rows, rows)  # each expert's last may be nearly empty
    grid = (row_tiles, triton.cdiv(outputs, tile.outputs))
    tiles = grid[0] * grid[1]
    splits = 1
    if rows <= FEW_ROWS:
        splits = gpu.splits(tiles, triton.cdiv(inputs, tile.inputs), gpu.tuning.product_programs)
    parts = out.new_empty(tiles, splits, tile.rows, tile.outputs + 4, dtype=torch.float32) if splits > 1 else None
    ahead = 0
    if gpu.tuning.overlaps and rows <= FEW_ROWS and not routes:
        ahead = min(gpu.tuning.prefetch_bytes * 8 // (tile.outputs * coding.bits), inputs // splits)
    registers = gpu.tuning.one_row_registers if tile.rows == 1 else None
    by_expert = routes.by_expert if routes and tile.rows > 1 else (None, None)
    product_kernel[(*grid, splits)](
        operand.x, operand.norm, operand.row_scales, *planes, routes and routes.choices, *by_expert,
        part.bias, out, parts, gpu.arrivals, rows, operand.eps,
        outputs, inputs, out.stride(0), experts, rows // len(operand.x), *coding,
        gate is not None, gate, adds, splits, tile.rows, tile.outputs, tile.inputs, ahead,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=registers, **gpu.overlap,
    )  # fmt: skip
