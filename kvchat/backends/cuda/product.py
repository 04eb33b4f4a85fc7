"""One Triton product for exact and quantised weights, with the norm before it and the gate or the residual after it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.backends.reference import Linear, Part
from kvchat.core.formats import RUN
from kvchat.core.quantized import Quantized, table

from .elementwise import Normed, activate, add_norm
from .quantized import load_blocks, load_levels, prepare
from .splits import Gpu, is_last_to_arrive
from .tuning import FEW_ROWS, Tile


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor, norm: tl.tensor, row_scales: tl.tensor, weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    steps: tl.tensor, offsets: tl.tensor, offset_steps: tl.tensor, table: tl.tensor,
    bias: tl.tensor, out: tl.tensor, parts: tl.tensor, arrivals: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, OUT_STRIDE: tl.constexpr, RUNS_PER_GROUP: tl.constexpr,
    BLOCK_BITS: tl.constexpr, GATED: tl.constexpr, GELU: tl.constexpr, ADDS: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes BLOCK_M rows, BLOCK_N outputs, and one of SPLITS stretches of the inputs."""
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    n = tl.minimum(n, OUTPUTS - 1)
    if OUTPUTS * INPUTS >= 2**31:
        n = n.to(tl.int64)
    if GATED:  # each output of the gate lies beside its partner
        n = n // 2 + n % 2 * (OUTPUTS // 2)

    total = tl.zeros((BLOCK_N, BLOCK_K if BLOCK_M == 1 else BLOCK_M), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    STEPS: tl.constexpr = (INPUTS + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K)
    for step in range(STEPS):
        block = tl.program_id(2) * STEPS + step
        k = block * BLOCK_K + tl.arange(0, BLOCK_K)
        if BLOCK_M == 1 and norm is not None:
            # A thread loads four float32 inputs. With eight weights, each tile would pass through shared memory.
            k = tl.max_contiguous(k, 4)
        present = k[None, :] < INPUTS
        left = tl.load(x + m[:, None] * INPUTS + k[None, :], mask=(m < rows)[:, None] & present, other=0.0)
        if scales is None:
            right = tl.load(weights + n[:, None] * INPUTS + k[None, :], mask=present, other=0.0)
        else:
            runs = block * (BLOCK_K // 32) + tl.arange(0, BLOCK_K // 32)
            if BLOCK_BITS:
                right = load_blocks(
                    weights, scales, steps, offsets, offset_steps, table, n, runs,
                    left.dtype, INPUTS // 32, RUNS_PER_GROUP, BLOCK_BITS,
                )  # fmt: skip
            else:
                right = load_levels(weights, scales, zeros, n, runs, left.dtype, INPUTS // 32, RUNS_PER_GROUP)
        if norm is not None:  # a whole row has the same divisor, so the division comes after the loop
            squares += left * left
            left *= tl.load(norm + k[None, :], mask=present, other=0.0)
        if BLOCK_M == 1:
            total += right.to(tl.float32) * left.to(tl.float32)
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
        live = (m < rows)[:, None]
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
        total *= tl.load(row_scales + m, mask=m < rows, other=0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + n).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, BLOCK_N // 2, 2)))
        total = activate(gate, GELU) * up
    place = tl.program_id(1) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    to = out + m[:, None] * OUT_STRIDE + place
    inside = (m < rows)[:, None] & (place < OUTPUTS // (1 + GATED))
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
    residual: Tensor | None = None, gate: str | None = None,
) -> Tensor:  # fmt: skip
    """Adds to `residual` in place. The result is float32.

    `gate` names an activation. The matrix then has one part, and the result is of `dtype`.
    """
    gated = gate is not None
    x = source.x if isinstance(source, Normed) else source
    widths = [part.outputs // 2 if gated else part.outputs for part in matrix]
    out = x.new_empty(len(x), sum(widths), dtype=dtype if gated else torch.float32) if residual is None else residual
    if not len(x):
        return out
    operands: dict[int, Operand] = {}  # parts with the same balance share one
    for part, own_out in zip(matrix, out.split(widths, dim=1)):
        tile = gpu.tuning.tile(len(x), part.is_quantized)
        assert tile, "this product is for cuBLAS"
        key = id(part.weight.balance) if isinstance(part.weight, Quantized) else 0
        if key not in operands:
            operands[key] = _operand(source, part.weight, tile, dtype)
        _launch(gpu, tile, operands[key], part, own_out, gate, adds=residual is not None)
    return out


def _operand(source: Tensor | Normed, weight: Tensor | Quantized, tile: Tile, dtype: torch.dtype) -> Operand:
    if isinstance(weight, Quantized):
        rows, row_scales = prepare(source, weight, dtype)
        return Operand(rows, row_scales=row_scales)
    if not isinstance(source, Normed):
        return Operand(source.contiguous())
    if dtype == torch.float16 and tile.rows > 1:  # tensor cores would need the undivided row, which can overflow it
        return Operand(add_norm(source, None, dtype))
    return Operand(*source)


def _launch(gpu: Gpu, tile: Tile, operand: Operand, part: Part, out: Tensor, gate: str | None, adds: bool) -> None:
    rows, inputs = operand.x.shape
    weight = part.weight
    planes: list[Tensor | Quantized | None] = [weight, *[None] * 6]
    runs_per_group = block_bits = 0
    if isinstance(weight, Quantized):
        format = weight.format
        levels = table(out.device) if format.coding == "table" else None
        planes = [weight.codes, weight.scales, weight.zeros, weight.steps, weight.offsets, weight.offset_steps, levels]
        runs_per_group = format.group // RUN
        block_bits = format.bits if format.is_blocks else 0
    stages = min(tile.stages, 2) if block_bits else tile.stages  # their many loads would overfill shared memory
    grid = (triton.cdiv(rows, tile.rows), triton.cdiv(part.outputs, tile.outputs))
    tiles = grid[0] * grid[1]
    splits = 1
    if rows <= FEW_ROWS:
        splits = gpu.splits(tiles, triton.cdiv(inputs, tile.inputs), gpu.tuning.product_programs)
    parts = out.new_empty(tiles, splits, tile.rows, tile.outputs + 4, dtype=torch.float32) if splits > 1 else None
    product_kernel[(*grid, splits)](
        operand.x, operand.norm, operand.row_scales, *planes, part.bias, out, parts, gpu.arrivals, rows, operand.eps,
        part.outputs, inputs, out.stride(0), runs_per_group, block_bits, gate is not None, gate == "gelu", adds, splits,
        tile.rows, tile.outputs, tile.inputs, num_warps=tile.warps, num_stages=stages,
    )  # fmt: skip
