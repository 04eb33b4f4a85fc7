"""Triton kernels between the products: norm with residual, rotate-and-store, and the gated activation.

Inputs are contiguous, arithmetic is float32, and every offset that can be large is 64-bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.backends.torch_cache import CacheLayer
from kvchat_weights.config import CLAMP, SLOPE

from .overlap import wait_for_inputs
from .splits import Gpu

TILE = 2048  # elements for one program; narrow rows share one
_CLAMP = tl.constexpr(CLAMP)
_SLOPE = tl.constexpr(SLOPE)


class Normed(NamedTuple):
    """An RMS norm that is still to be computed, if possible by the product that reads it."""

    x: Tensor
    weight: Tensor
    eps: float


def _tile(width: int) -> tuple[int, int]:
    block = triton.next_power_of_2(width)
    return max(TILE // block, 1), block


@triton.jit(do_not_specialize=["rows"])
def add_norm_kernel(
    x: tl.tensor, delta: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAPS)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < WIDTH)
    at = row * WIDTH + columns
    total = tl.load(x + at, mask=inside, other=0.0)
    if delta is not None:
        total += tl.load(delta + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(x + at, total, mask=inside)
    shrink = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) / WIDTH + eps)
    normed = total * shrink * tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    tl.store(out + at, normed.to(out.dtype.element_ty), mask=inside)


def add_norm(gpu: Gpu, normed: Normed, delta: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Adds `delta` to the float32 `x` in place, and returns the norm of the sum."""
    x, weight, eps = normed
    out = torch.empty_like(x, dtype=dtype)
    rows, block = _tile(x.shape[1])
    add_norm_kernel[(triton.cdiv(len(x), rows),)](
        x, delta, weight, out, len(x), eps, x.shape[1], rows, block, num_warps=8, **gpu.overlap
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def rotate_store_kernel(
    qkv: tl.tensor, angles: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, v_norm: tl.tensor, slots: tl.tensor,
    q: tl.tensor, cache: tl.tensor, scales: tl.tensor, tokens: tl.tensor, pool_slots: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    POOL: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token. A token's heads run queries, keys, values."""
    wait_for_inputs(OVERLAPS)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    pairs = tl.arange(0, BLOCK)[None, :]
    token = row // (HEADS + 2 * KV_HEADS)
    head = row % (HEADS + 2 * KV_HEADS)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    inside = (token < tokens) & (pairs < HALF)
    low = tl.load(qkv + row * (2 * HALF) + pairs, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(qkv + row * (2 * HALF) + HALF + pairs, mask=inside, other=0.0).to(tl.float32)

    if q_norm is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + eps)
        low *= _norm_factors(shrink, is_query, is_value, q_norm, k_norm, v_norm, pairs, pairs < HALF)
        high *= _norm_factors(shrink, is_query, is_value, q_norm, k_norm, v_norm, HALF + pairs, pairs < HALF)
    if angles is not None:
        cos = tl.load(angles + token * (2 * HALF) + pairs, mask=inside & ~is_value, other=1.0)
        sin = tl.load(angles + token * (2 * HALF) + HALF + pairs, mask=inside & ~is_value, other=0.0)
        low, high = low * cos - high * sin, high * cos + low * sin
    _store_halves(q + (token * HEADS + head) * (2 * HALF) + pairs, low, high, inside & is_query, HALF)

    kv_head = head % KV_HEADS  # HEADS is a multiple of KV_HEADS
    own_slot = slots + kv_head * tokens + token if POOL else slots + token
    slot = tl.load(own_slot, mask=token < tokens, other=0) + is_value.to(tl.int64) * pool_slots
    entry = slot if POOL else slot * KV_HEADS + kv_head
    if scales is not None:
        scale = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1, keep_dims=True) / 127
        poison = 0 * tl.sum(low + high, 1, keep_dims=True)  # NaN must not be lost with the codes
        tl.store(scales + entry, scale + poison, mask=(token < tokens) & ~is_query)
        low = tl.floor(low / tl.maximum(scale, 1e-30) + 0.5)
        high = tl.floor(high / tl.maximum(scale, 1e-30) + 0.5)
    _store_halves(cache + entry * (2 * HALF) + pairs, low, high, inside & ~is_query, HALF)


@triton.jit
def _norm_factors(
    shrink: tl.tensor, is_query: tl.tensor, is_value: tl.tensor,
    q_norm: tl.tensor, k_norm: tl.tensor, v_norm: tl.tensor, dims: tl.tensor, inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    of_queries = tl.load(q_norm + dims, mask=inside, other=0.0)
    factors = shrink * tl.where(is_query, of_queries, tl.load(k_norm + dims, mask=inside, other=0.0))
    if v_norm is not None:
        factors = tl.where(is_value, shrink * tl.load(v_norm + dims, mask=inside, other=0.0), factors)
    else:
        factors = tl.where(is_value, 1.0, factors)
    return factors


@triton.jit
def _store_halves(to: tl.tensor, low: tl.tensor, high: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(to, low.to(to.dtype.element_ty), mask=inside)
    tl.store(to + HALF, high.to(to.dtype.element_ty), mask=inside)


def rotate_store(
    gpu: Gpu,
    qkv: Tensor,
    angles: Tensor | None,
    norms: Sequence[Tensor],
    eps: float,
    slots: Tensor,
    cache: CacheLayer,
    dtype: torch.dtype,
) -> Tensor:
    _, pool_slots, _, dim = cache.data.shape
    kv_heads = cache.group.kv_heads
    heads = qkv.shape[1] // dim - 2 * kv_heads
    rows, block = _tile(dim // 2)
    q = qkv.new_empty(len(qkv), heads * dim, dtype=dtype)
    rotate_store_kernel[(triton.cdiv(qkv.numel() // dim, rows),)](
        qkv, angles, *(*norms, None, None, None)[:3], slots, q, cache.data, cache.scales, len(qkv), pool_slots, eps,
        heads, kv_heads, dim // 2, rows, block, cache.group.is_pool, num_warps=8, **gpu.overlap,
    )  # fmt: skip
    return q


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    argument = gate
    if ACTIVATION == "gelu":  # in its tanh form: (1 + tanh(u)) / 2 = sigmoid(2u)
        argument = 1.59576912 * gate * (1 + 0.044715 * gate * gate)
    if ACTIVATION == "clamped":  # unlike minimum(), where() keeps a NaN
        gate = tl.where(gate > _CLAMP, _CLAMP, gate)
        up = tl.where(up > _CLAMP, _CLAMP, tl.where(up < -_CLAMP, -_CLAMP, up)) + 1
        argument = _SLOPE * gate
    return gate * tl.sigmoid(argument) * up


@triton.jit(do_not_specialize=["rows"])
def gate_kernel(
    gate_up: tl.tensor, out: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_inputs(OVERLAPS)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < WIDTH)
    gate = tl.load(gate_up + row * (2 * WIDTH) + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * (2 * WIDTH) + WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gated(gate, up, ACTIVATION).to(out.dtype.element_ty), mask=inside)


def gate(gpu: Gpu, gate_up: Tensor, activation: str = "silu") -> Tensor:
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(len(gate_up), width)
    rows, block = _tile(min(width, TILE))
    grid = (triton.cdiv(len(out), rows), triton.cdiv(width, block))
    gate_kernel[grid](gate_up, out, len(out), width, activation, rows, block, **gpu.overlap)
    return out
