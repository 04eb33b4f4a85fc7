"""Attention in Triton: tiled for prefill, and split along the keys for decode.

It reads pages of any size, causally or through a mask. A slab is one large page.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.backends.torch_cache import CacheLayer

from .overlap import wait_for_inputs
from .splits import Gpu, is_last_to_arrive


class Pages(NamedTuple):
    """What each sequence reads. The tensors are on the device."""

    page_size: int
    table: Tensor  # int32 [sequences, pages]
    lengths: Tensor  # int32 [sequences]
    starts: Tensor  # int32 [sequences + 1]: where each one's queries begin
    most_queries: int
    window: int | None = None
    mask: Tensor | None = None  # bool [tokens, pages * page_size], in place of causality and the window


@triton.jit(do_not_specialize=["table_width", "window"])
def attention_kernel(
    q: tl.tensor, cache: tl.tensor, scales: tl.tensor, table: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    mask: tl.tensor, sinks: tl.tensor, out: tl.tensor, parts: tl.tensor, log_totals: tl.tensor, arrivals: tl.tensor,
    pool_slots: tl.tensor, table_width: tl.tensor, window: tl.tensor, softmax_scale: tl.tensor,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one KV head, a share of its keys, and BLOCK_M rows that run [query][head of the group]."""
    tile = tl.program_id(0) // SPLITS
    split = tl.program_id(0) % SPLITS
    kv_head = tl.program_id(1)
    sequence = tl.program_id(2)
    first_token = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first_token
    length = tl.load(lengths + sequence)

    first_row = tile * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)
    live = rows < count * GROUP
    inside = live[:, None] & (dims < DIM)[None, :]
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = (tokens * KV_HEADS + kv_head) * GROUP + rows % GROUP

    oldest = 0
    newest = length
    if mask is None:
        oldest = tl.maximum(length - count + first_row // GROUP + 1 - window, 0)
        newest = tl.minimum(length - count + (first_row + BLOCK_M - 1) // GROUP + 1, length)
    newest = tl.where(first_row < count * GROUP, newest, oldest)
    share = tl.cdiv(newest - oldest, SPLITS * BLOCK_N) * BLOCK_N
    stop = tl.minimum(oldest + (split + 1) * share, newest)

    wait_for_inputs(OVERLAPS)  # the host wrote all that was read so far

    queries = tl.load(q + heads[:, None] * DIM + dims[None, :], mask=inside, other=0.0)
    top = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, so that a row that sees nothing makes no NaN
    total = tl.zeros((BLOCK_M,), tl.float32)
    if sinks is not None:  # the first split counts them
        top = tl.load(sinks + heads, mask=live & (split == 0), other=-1e30)
        total += (split == 0).to(tl.float32)
    summed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(oldest + split * share, stop, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        present = columns < stop
        pages = tl.load(table + sequence * table_width + columns // PAGE, mask=present, other=0)
        slots = pages.to(tl.int64) * PAGE + columns % PAGE
        keys = _gather(cache, scales, slots * KV_HEADS + kv_head, present, dims, DIM).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * softmax_scale
        if mask is None:
            age = (length - count + rows // GROUP)[:, None] - columns[None, :]
            visible = present[None, :] & (age >= 0) & (age < window)
        else:
            flags = mask + tokens[:, None] * (table_width * PAGE) + columns[None, :]
            visible = tl.load(flags, mask=live[:, None] & present[None, :], other=0) != 0
        scores = tl.where(visible, scores, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        shrink = tl.exp(top - new_top)
        values = _gather(cache, scales, (pool_slots + slots) * KV_HEADS + kv_head, present, dims, DIM).to(queries.dtype)
        summed = tl.dot(weights.to(queries.dtype), values, summed * shrink[:, None], input_precision="ieee")
        total = total * shrink + tl.sum(weights, 1)
        top = new_top

    total = tl.where(total == 0, 1.0, total)
    result = summed / total[:, None]
    if SPLITS > 1:
        first_part = parts + heads[:, None] * (SPLITS * DIM) + dims[None, :]
        first_log = log_totals + heads * SPLITS
        tl.store(first_part + split * DIM, result, mask=inside)
        tl.store(first_log + split, top + tl.log(total), mask=live)
        counter = arrivals + (tile * KV_HEADS + kv_head) * tl.num_programs(2) + sequence
        if not is_last_to_arrive(counter, SPLITS):
            return
        result = _merge(first_part, first_log, inside, live, DIM, SPLITS)
    tl.store(out + heads[:, None] * DIM + dims[None, :], result.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _gather(
    cache: tl.tensor, scales: tl.tensor, entries: tl.tensor, present: tl.tensor, dims: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    inside = present[:, None] & (dims < DIM)[None, :]
    heads = tl.load(cache + entries[:, None] * DIM + dims[None, :], mask=inside, other=0.0)
    if scales is not None:
        heads = heads.to(tl.float32) * tl.load(scales + entries, mask=present, other=0.0)[:, None]
    return heads


@triton.jit
def _merge(
    parts: tl.tensor, log_totals: tl.tensor, inside: tl.tensor, live: tl.tensor, DIM: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    """Other multiprocessors wrote these, so the loads go past this one's own cache."""
    every_log = log_totals[:, None] + tl.arange(0, SPLITS)[None, :]
    logs = tl.load(every_log, mask=live[:, None], other=0.0, cache_modifier=".cg")
    top = tl.max(logs, 1)
    merged = tl.zeros(parts.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        weight = tl.exp(tl.load(log_totals + split, mask=live, other=0.0, cache_modifier=".cg") - top)
        merged += weight[:, None] * tl.load(parts + split * DIM, mask=inside, other=0.0, cache_modifier=".cg")
    return merged / tl.sum(tl.exp(logs - top[:, None]), 1)[:, None]


def attend(gpu: Gpu, pages: Pages, q: Tensor, cache: CacheLayer, sinks: Tensor | None = None) -> Tensor:
    """q is [tokens, heads, dim]. The launch depends on shapes alone."""
    tokens, heads, dim = q.shape
    _, pool_slots, kv_heads, _ = cache.data.shape
    sequences, table_width = pages.table.shape
    tuning = gpu.tuning
    group = heads // kv_heads
    reach = table_width * pages.page_size
    window = min(pages.window or reach, reach)

    block_d = max(triton.next_power_of_2(dim), 16)
    head_bytes = block_d * max(cache.data.element_size(), q.element_size())
    is_tall = pages.most_queries * group > 32 and tuning.attention_prefills and block_d <= 256
    block_m = 64 if is_tall else 16
    block_n = tuning.attention_keys if head_bytes <= 256 else max(tuning.attention_keys // max(block_d // 128, 2), 16)
    tiles = triton.cdiv(pages.most_queries * group, block_m)
    splits = gpu.splits(tiles * kv_heads * sequences, window // block_n, tuning.attention_programs)

    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    parts = q.new_empty(tokens, heads, splits, dim, dtype=torch.float32) if splits > 1 else None
    log_totals = q.new_empty(tokens, heads, splits, dtype=torch.float32) if splits > 1 else None
    mask = None if pages.mask is None else pages.mask.view(torch.uint8)
    sinks = None if sinks is None else sinks.contiguous()
    attention_kernel[(tiles * splits, kv_heads, sequences)](
        q.contiguous(), cache.data, cache.scales, pages.table, pages.lengths, pages.starts, mask, sinks,
        out, parts, log_totals, gpu.arrivals, pool_slots, table_width, window, dim**-0.5,
        pages.page_size, kv_heads, group, dim, splits, block_m, block_n, block_d,
        num_stages=tuning.attention_stages, **gpu.overlap,
    )  # fmt: skip
    return out
