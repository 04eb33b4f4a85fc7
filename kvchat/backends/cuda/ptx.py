"""Instructions that Triton does not offer. Each is also spelt out, for its interpreter and for ROCm."""

import torch
import triton
import triton.language as tl

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and not torch.version.hip)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, picks: tl.tensor) -> tl.tensor:
    """Byte i of the result is that one of the two words' eight bytes which nibble i of `picks` names."""
    if HAS_PTX:
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, picks], tl.uint32, True, 1)
    both = tl.cast(high, tl.uint64) << 32 | tl.cast(low, tl.uint64)
    picked = 0
    for i in tl.static_range(4):
        picked |= (both >> tl.cast((picks >> 4 * i & 7) * 8, tl.uint64) & 255) << 8 * i
    return tl.cast(picked, tl.uint32)


@triton.jit
def dot_four(codes: tl.tensor, first_pair: tl.tensor, second_pair: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds the products of a word's four unsigned bytes with two words of two int16 each."""
    if HAS_PTX:
        return tl.inline_asm_elementwise(
            "{ .reg .s32 t; dp2a.lo.s32.u32 t, $2, $1, $4; dp2a.hi.s32.u32 $0, $3, $1, t; }",
            "=r,r,r,r,r", [codes, first_pair, second_pair, total], tl.int32, True, 1,
        )  # fmt: skip
    for i in tl.static_range(4):
        number = (first_pair if i < 2 else second_pair) << 16 * (1 - i % 2) >> 16
        total += number * tl.cast(codes >> 8 * i & 255, tl.int32)
    return total


@triton.jit
def subtract_in_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a - b, in float16. Left to itself, LLVM swaps the numbers of each pair before, and back again after."""
    if HAS_PTX:
        return tl.inline_asm_elementwise("sub.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.float16, True, 2)
    return a - b
