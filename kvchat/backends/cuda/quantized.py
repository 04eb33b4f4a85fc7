"""A Triton product with q8 or q4 weights (see formats.py), which are expanded only in registers."""

import triton
import triton.language as tl
from torch import Tensor

from kvchat.core.formats import RUN, Quantized, hadamard


@triton.jit(do_not_specialize=["rows"])
def rotate_kernel(
    x: tl.tensor, balance: tl.tensor, rotation: tl.tensor, out: tl.tensor,
    rows: tl.tensor, INPUTS: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """out = rotate(x * balance), for BLOCK runs of any rows."""
    runs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    lanes = tl.arange(0, 32)
    row = runs // RUNS
    k = runs % RUNS * 32 + lanes[None, :]
    values = tl.load(x + row * INPUTS + k, mask=(row < rows) & (k < INPUTS), other=0.0).to(tl.float32)
    matrix = tl.load(rotation + lanes[:, None] * 32 + lanes[None, :])
    rotated = tl.dot(values * tl.load(balance + k), matrix, input_precision="ieee")
    tl.store(out + runs * 32 + lanes[None, :], rotated.to(out.dtype.element_ty), mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUNS: tl.constexpr, GROUPS: tl.constexpr,
    RUNS_PER_GROUP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    m = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, RUNS, BLOCK_R):
        runs = (first + tl.arange(0, BLOCK_R))[None, :, None]
        run_at = n[:, None, None] * RUNS + runs  # [outputs, runs, 1]
        group_at = n[:, None, None] * GROUPS + runs // RUNS_PER_GROUP
        inside = (n < OUTPUTS)[:, None, None] & (runs < RUNS)
        if zeros is None:
            stored = tl.load(codes + run_at * 32 + tl.arange(0, 32)[None, None, :], mask=inside, other=0)
            steps = stored.to(tl.float32) - 128
        else:
            pairs = tl.load(codes + run_at * 16 + tl.arange(0, 16)[None, None, :], mask=inside, other=0)
            halves = tl.reshape(tl.permute(tl.join(pairs & 15, pairs >> 4), (0, 1, 3, 2)), (BLOCK_N, BLOCK_R, 32))
            steps = halves.to(tl.float32) - tl.load(zeros + group_at, mask=inside, other=0).to(tl.float32) / 16
        weights = steps * tl.load(scales + group_at, mask=inside, other=0.0).to(tl.float32)
        k = first * 32 + tl.arange(0, BLOCK_R * 32)
        left = tl.load(
            x + m[:, None] * INPUTS + k[None, :], mask=(m < rows)[:, None] & (k < INPUTS)[None, :], other=0.0
        )
        right = tl.trans(tl.reshape(weights, (BLOCK_N, BLOCK_R * 32)).to(left.dtype))
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, mask=n < OUTPUTS, other=0.0).to(tl.float32)[None, :]
    to = out + m[:, None] * OUTPUTS + n[None, :]
    tl.store(to, total.to(out.dtype.element_ty), mask=(m < rows)[:, None] & (n < OUTPUTS)[None, :])


def _rotated(x: Tensor, balance: Tensor) -> Tensor:
    out = x.new_empty(len(x), len(balance))
    runs = len(balance) // RUN
    block = 32
    rotate_kernel[(triton.cdiv(len(x) * runs, block),)](
        x, balance, hadamard(x.device), out, len(x), x.shape[1], runs, block
    )
    return out


def product(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    x = x.contiguous()
    if weight.balance is not None:
        x = _rotated(x, weight.balance)
    outputs, groups = weight.scales.shape
    runs = triton.cdiv(weight.inputs, RUN)
    out = x.new_empty(len(x), outputs)
    # Few rows are bound by memory and want many programs; many rows want large tiles.
    block_m, block_n, block_r = (16, 32, 8) if len(x) <= 16 else (64, 64, 2)
    product_kernel[(triton.cdiv(outputs, block_n), triton.cdiv(len(x), block_m))](
        x, weight.codes, weight.scales, weight.zeros, bias, out,
        len(x), outputs, x.shape[1], runs, groups, weight.format.group // RUN, block_m, block_n, block_r,
    )  # fmt: skip
    return out
