"""Triton kernels for the recurrent layers. They read a pass's StateSpans from a table, so a graph can hold them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.backends.base import DeltaWeights
from kvchat.core.states import JOURNAL, MAX_REPLAYED, StatePlace, StatePlan, StateSpan
from kvchat_weights.arrays import as_tensor
from kvchat_weights.config import DeltaSpec, RecurrentSpec

from .overlap import wait_for_inputs
from .splits import Gpu

TOKENS = 16  # that one program convolves
CHANNELS = 128
VALUES = 16  # the columns of a head's state that one program keeps in registers
_FIELDS = tl.constexpr(len(StateSpan._fields))
_JOURNAL = tl.constexpr(JOURNAL)
_MAX_REPLAYED = tl.constexpr(MAX_REPLAYED)


@triton.jit
def read_span(table: tl.tensor) -> tuple[tl.tensor, ...]:
    span = table + tl.program_id(0) * _FIELDS
    start, tokens, source = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    seat, first, replayed = tl.load(span + 3), tl.load(span + 4), tl.load(span + 5)
    settled, target, journals = tl.load(span + 6), tl.load(span + 7), tl.load(span + 8)
    wide = start.to(tl.int64)
    return wide, tokens, source.to(tl.int64), seat.to(tl.int64), first, replayed, settled, target.to(tl.int64), journals


@triton.jit
def convolve_kernel(
    table: tl.tensor, x: tl.tensor, taps: tl.tensor, rows: tl.tensor, journal: tl.tensor, new: tl.tensor,
    old: tl.tensor, X_WIDTH: tl.constexpr, ROW: tl.constexpr, ENTRY: tl.constexpr, INPUTS: tl.constexpr,
    CONVOLVED: tl.constexpr, KERNEL: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """`new` gets the new tokens' inputs and `old` the replayed ones', with their first columns convolved."""
    wait_for_inputs(OVERLAPS)
    start, tokens, source, seat, first, replayed, settled, target, journals = read_span(table)
    places = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]  # in the stream
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (places < replayed + tokens) & (columns < INPUTS)
    is_channel = columns < CONVOLVED
    ring = journal + seat * _JOURNAL * ENTRY + columns
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for tap in tl.static_range(KERNEL):
        at = places + (tap + 1 - KERNEL)
        tail = rows + source * ROW + (at + KERNEL - 1) * CONVOLVED + columns
        own = tl.load(tail, mask=inside & is_channel & (at < 0), other=0.0)
        own += tl.load(ring + (first + at) % _JOURNAL * ENTRY, mask=inside & (at >= 0) & (at < replayed), other=0.0)
        fresh = x + (start + at - replayed) * X_WIDTH + columns
        own += tl.load(fresh, mask=inside & (at >= replayed), other=0.0).to(tl.float32)
        total += own * tl.load(taps + tap * CONVOLVED + columns, mask=is_channel, other=0.0)
        if tap > 0:
            kept = rows + target * ROW + (tap - 1) * CONVOLVED + columns + 0 * places
            tl.store(kept, own, mask=inside & is_channel & (places == settled - 1))
    is_new = places >= replayed
    tl.store(ring + (first + places) % _JOURNAL * ENTRY, own, mask=inside & is_new & (journals != 0))
    total = tl.where(is_channel, total, own)
    tl.store(new + (start + places - replayed) * INPUTS + columns, total, mask=inside & is_new)
    tl.store(old + (tl.program_id(0) * _MAX_REPLAYED + places) * INPUTS + columns, total, mask=inside & ~is_new)


def convolve(
    gpu: Gpu, plan: StatePlan, table: Tensor, x: Tensor, taps: Tensor, spec: RecurrentSpec, place: StatePlace
) -> tuple[Tensor, Tensor]:
    rows, journal = map(as_tensor, plan.states)
    new = x.new_empty(len(x), spec.input_size, dtype=torch.float32)
    old = new.new_empty(len(table), MAX_REPLAYED, spec.input_size)
    longest = MAX_REPLAYED + max(span.tokens for span in plan.spans)
    convolve_kernel[(len(table), triton.cdiv(longest, TOKENS), triton.cdiv(spec.input_size, CHANNELS))](
        table, x, taps, rows[:, place.state :], journal[:, :, place.inputs :], new, old, x.shape[1], rows.shape[1],
        journal.shape[2], spec.input_size, spec.channels, spec.kernel, TOKENS, CHANNELS, **gpu.overlap,
    )  # fmt: skip
    return new, old


@triton.jit
def activated(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(at, mask=mask, other=0.0)
    return x * tl.sigmoid(x)


@triton.jit
def delta_rule_kernel(
    table: tl.tensor, new: tl.tensor, old: tl.tensor, rates: tl.tensor, biases: tl.tensor, rows: tl.tensor,
    out: tl.tensor, ROW: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TILES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A token at a time. The columns of a state do not depend on one another."""
    wait_for_inputs(OVERLAPS)
    KEY_SIZE: tl.constexpr = KEY_HEADS * KEY_DIM
    CONVOLVED: tl.constexpr = 2 * KEY_SIZE + HEADS * VALUE_DIM
    INPUTS: tl.constexpr = CONVOLVED + 2 * HEADS
    start, tokens, source, _, _, replayed, settled, target, _ = read_span(table)
    head = tl.program_id(1)
    key_head = head % KEY_HEADS if TILES else head // (HEADS // KEY_HEADS)
    keys = tl.arange(0, KEYS)
    values = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key = keys < KEY_DIM
    is_value = values < VALUE_DIM
    inside = is_key[:, None] & is_value[None, :]
    cells = rows + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    state = tl.load(cells + source * ROW, mask=inside, other=0.0)
    rate = tl.load(rates + head)
    bias = tl.load(biases + head)
    for place in range(replayed + tokens):
        token = start + place - replayed
        inputs = old + (tl.program_id(0) * _MAX_REPLAYED + place) * INPUTS if place < replayed else new + token * INPUTS
        q = activated(inputs + key_head * KEY_DIM + keys, is_key)
        k = activated(inputs + KEY_SIZE + key_head * KEY_DIM + keys, is_key)
        v = activated(inputs + 2 * KEY_SIZE + head * VALUE_DIM + values, is_value)
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        step = tl.load(inputs + CONVOLVED + HEADS + head) + bias
        state *= tl.exp(rate * softplus(step))
        change = tl.sigmoid(tl.load(inputs + CONVOLVED + head)) * (v - tl.sum(state * k[:, None], 0))
        state += k[:, None] * change[None, :]
        result = tl.sum(state * q[:, None], 0)
        tl.store(out + (token * HEADS + head) * VALUE_DIM + values, result, mask=is_value & (place >= replayed))
        if place == settled - 1:
            tl.store(cells + target * ROW, state, mask=inside)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Adding 1 would round a small term away, and slow decays are made of those."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-2, small * (1 - small / 2 + small * small / 3), tl.log(1 + small))


def delta_rule(
    gpu: Gpu,
    plan: StatePlan,
    table: Tensor,
    x: Tensor,
    weights: DeltaWeights[Tensor],
    spec: DeltaSpec,
    place: StatePlace,
) -> Tensor:
    """[tokens, value heads, value_dim], before the norm."""
    new, old = convolve(gpu, plan, table, x, weights.taps, spec, place)
    rows = as_tensor(plan.states.rows)
    out = new.new_empty(len(x), spec.value_heads, spec.value_dim)
    after_tail = place.state + (spec.kernel - 1) * spec.channels
    delta_rule_kernel[(len(table), spec.value_heads, triton.cdiv(spec.value_dim, VALUES))](
        table, new, old, weights.rates, weights.biases, rows[:, after_tail:], out, rows.shape[1], spec.key_heads,
        spec.value_heads, spec.key_dim, spec.value_dim, spec.tiles_heads, triton.next_power_of_2(spec.key_dim), VALUES,
        num_warps=1, **gpu.overlap,
    )  # fmt: skip
    return out
