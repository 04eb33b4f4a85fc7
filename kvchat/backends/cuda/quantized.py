"""A Triton product with q8 or q4 weights (see formats.py), which are expanded only in registers."""

import triton
import triton.language as tl
from torch import Tensor

from ...formats import Quantized


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    m = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, GROUPS, BLOCK_G):
        groups = first + tl.arange(0, BLOCK_G)
        at = n[:, None, None] * GROUPS + groups[None, :, None]  # [outputs, groups, 1]
        inside = (n < OUTPUTS)[:, None, None] & (groups < GROUPS)[None, :, None]
        if zeros is None:
            levels = tl.load(codes + at * 32 + tl.arange(0, 32)[None, None, :], mask=inside, other=0).to(tl.float32)
        else:
            pairs = tl.load(codes + at * 16 + tl.arange(0, 16)[None, None, :], mask=inside, other=0)
            halves = tl.reshape(tl.permute(tl.join(pairs & 15, pairs >> 4), (0, 1, 3, 2)), (BLOCK_N, BLOCK_G, 32))
            levels = halves.to(tl.float32) - tl.load(zeros + at, mask=inside, other=0).to(tl.float32) / 16
        weights = levels * tl.load(scales + at, mask=inside, other=0.0).to(tl.float32)
        k = first * 32 + tl.arange(0, BLOCK_G * 32)
        left = tl.load(
            x + m[:, None] * INPUTS + k[None, :], mask=(m < rows)[:, None] & (k < INPUTS)[None, :], other=0.0
        )
        right = tl.trans(tl.reshape(weights, (BLOCK_N, BLOCK_G * 32)).to(left.dtype))
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + n, mask=n < OUTPUTS, other=0.0).to(tl.float32)[None, :]
    to = out + m[:, None] * OUTPUTS + n[None, :]
    tl.store(to, total.to(out.dtype.element_ty), mask=(m < rows)[:, None] & (n < OUTPUTS)[None, :])


def product(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    outputs, groups = weight.scales.shape
    out = x.new_empty(len(x), outputs)
    # Few rows are bound by memory and want many programs; many rows want large tiles.
    block_m, block_n, block_g = (16, 32, 8) if len(x) <= 16 else (64, 64, 2)
    product_kernel[(triton.cdiv(outputs, block_n), triton.cdiv(len(x), block_m))](
        x.contiguous(), weight.codes, weight.scales, weight.zeros, bias, out,
        len(x), outputs, weight.inputs, groups, block_m, block_n, block_g,
    )  # fmt: skip
    return out
