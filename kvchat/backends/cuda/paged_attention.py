"""Paged attention in Triton, at any page size: tiled for prefill, split along the keys for decode."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.backends.torch_cache import CacheLayer

PROGRAMS_WANTED = 256  # about two for each multiprocessor of a large GPU
MAX_SPLITS = 32


@triton.jit(do_not_specialize=["table_width", "window"])
def attention_kernel(
    q: tl.tensor, cache: tl.tensor, scales: tl.tensor, table: tl.tensor, lengths: tl.tensor, starts: tl.tensor,
    out: tl.tensor, log_totals: tl.tensor, pool_slots: tl.tensor, table_width: tl.tensor, window: tl.tensor,
    softmax_scale: tl.tensor, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one KV head, a share of its keys, and BLOCK_M rows that run [query][head of the group]."""
    first_row, split = tl.program_id(0) // SPLITS * BLOCK_M, tl.program_id(0) % SPLITS
    kv_head, sequence = tl.program_id(1), tl.program_id(2)
    first_token = tl.load(starts + sequence)
    count, length = tl.load(starts + sequence + 1) - first_token, tl.load(lengths + sequence)

    rows, dims = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    live, positions = rows < count * GROUP, length - count + rows // GROUP
    heads = ((first_token + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    queries = tl.load(q + heads[:, None] * DIM + dims[None, :], mask=live[:, None] & (dims < DIM)[None, :], other=0.0)

    oldest = tl.maximum(length - count + first_row // GROUP + 1 - window, 0)
    newest = tl.minimum(length - count + (first_row + BLOCK_M - 1) // GROUP + 1, length)
    newest = tl.where(first_row < count * GROUP, newest, oldest)
    share = tl.cdiv(newest - oldest, SPLITS * BLOCK_N) * BLOCK_N
    stop = tl.minimum(oldest + (split + 1) * share, newest)

    top = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, so that a row that sees nothing makes no NaN
    total, summed = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(oldest + split * share, stop, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        present = columns < stop
        pages = tl.load(table + sequence * table_width + columns // PAGE, mask=present, other=0)
        slots = pages.to(tl.int64) * PAGE + columns % PAGE
        keys = _gather(cache, scales, slots * KV_HEADS + kv_head, present, dims, DIM).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * softmax_scale
        age = positions[:, None] - columns[None, :]
        scores = tl.where(present[None, :] & (age >= 0) & (age < window), scores, -float("inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = _gather(cache, scales, (pool_slots + slots) * KV_HEADS + kv_head, present, dims, DIM).to(queries.dtype)
        summed = tl.dot(weights.to(queries.dtype), values, summed * shrink[:, None], input_precision="ieee")
        top, total = new_top, total * shrink + tl.sum(weights, 1)

    total, piece = tl.where(total == 0, 1.0, total), heads * SPLITS + split
    result = (summed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + piece[:, None] * DIM + dims[None, :], result, mask=live[:, None] & (dims < DIM)[None, :])
    if log_totals is not None:
        tl.store(log_totals + piece, top + tl.log(total), mask=live)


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
def merge_kernel(
    pieces: tl.tensor, log_totals: tl.tensor, out: tl.tensor,
    DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    own = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_totals + own)
    weights = tl.exp(logs - tl.max(logs, 0))
    values = tl.load(pieces + own[:, None] * DIM + dims[None, :], mask=(dims < DIM)[None, :], other=0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DIM + dims, merged.to(out.dtype.element_ty), mask=dims < DIM)


def paged_attention(
    q: Tensor, cache: CacheLayer, table: Tensor, lengths: Tensor, starts: Tensor,
    page_size: int, max_queries: int, window: int | None,
) -> Tensor:  # fmt: skip
    """q is [tokens, heads, dim]; sequence i has the tokens from starts[i]. The launch depends on shapes alone."""
    (tokens, heads, dim), (_, pool_slots, kv_heads, _) = q.shape, cache.data.shape
    group, block_d, reach = heads // kv_heads, max(triton.next_power_of_2(dim), 16), table.shape[1] * page_size
    block_m = 16 if max_queries * group <= 16 else 64
    block_n = 64 if block_d * max(cache.data.element_size(), 2) <= 256 else 32
    tiles = triton.cdiv(max_queries * group, block_m)
    wanted = min(PROGRAMS_WANTED // (tiles * kv_heads * len(table)), min(reach, window or reach) // (2 * block_n))
    splits = triton.next_power_of_2(min(max(wanted, 1), MAX_SPLITS))

    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    pieces = out if splits == 1 else q.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
    log_totals = None if splits == 1 else pieces.new_empty(tokens, heads, splits)
    attention_kernel[(tiles * splits, kv_heads, len(table))](
        q.contiguous(), cache.data, cache.scales, table, lengths, starts, pieces, log_totals,
        pool_slots, table.shape[1], window or reach, dim**-0.5,
        page_size, kv_heads, group, dim, splits, block_m, block_n, block_d, num_stages=2,
    )  # fmt: skip
    if splits > 1:
        merge_kernel[(tokens * heads,)](pieces, log_totals, out, dim, splits, block_d)
    return out
