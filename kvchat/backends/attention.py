"""Attention in torch, one way for each view. Masks and indices are prepared once for all layers."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..plan import MaskView, PagedView, Segment, View
from .torch_cache import CacheLayer

# (queries [tokens, heads, dim], one layer's cache) -> [tokens, heads, dim]
Attend = Callable[[Tensor, CacheLayer], Tensor]


def prepare_attention(view: View, device: torch.device, compile_flex: bool) -> Attend:
    if isinstance(view, MaskView):
        masks = view.mask.to(device).split(view.counts)
        return one_by_one(view.counts, [_over_slab(slab, mask) for slab, mask in zip(view.slabs, masks)])
    if isinstance(view, PagedView):
        segments = list(view.segments(most_queries=256))
        return one_by_one([each.mask.shape[1] for each in segments], [_gathered(each, device) for each in segments])
    from .flex import over_block_row  # imports torch._dynamo, which takes seconds

    counts = [row.mask.seq_lengths[0] for row in view.rows]
    return one_by_one(counts, [over_block_row(row, device, compile_flex) for row in view.rows])


def one_by_one(counts: list[int], pieces: list[Attend]) -> Attend:
    return lambda q, kv: torch.cat([attend(rows, kv) for attend, rows in zip(pieces, q.split(counts))])


def _over_slab(slab: int, mask: Tensor) -> Attend:
    slots = slice(slab * mask.shape[1], (slab + 1) * mask.shape[1])
    return lambda q, kv: masked_attention(q[None], kv.take(slots)[:, None], mask[None])[0]


def _gathered(segment: Segment, device: torch.device) -> Attend:
    slots = torch.from_numpy(segment.slots).to(device)
    mask = F.pad(torch.from_numpy(segment.mask), (len(slots) - segment.mask.shape[2], 0), value=True).to(device)
    return lambda q, kv: masked_attention(q[None], kv.take(slots)[:, None], mask)[0]


def masked_attention(q: Tensor, kv: Tensor, mask: Tensor) -> Tensor:
    """q [batch, queries, heads, dim], kv [2, batch, keys, kv heads, dim], mask [batch, queries, keys].

    A group's heads are folded into the queries: given enable_gqa and a mask, SDPA would copy each
    KV head once for every head in its group.
    """
    keys, values = kv.to(q.dtype).transpose(2, 3)
    queries, group = q.shape[1], q.shape[2] // keys.shape[1]
    folded = q.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)  # [batch, kv heads, queries * group, dim]
    rows = mask if queries == 1 else mask.repeat_interleave(group, dim=1)
    out = F.scaled_dot_product_attention(folded, keys, values, rows[:, None])
    return torch.unflatten(out, 2, (queries, group)).transpose(1, 2).flatten(2, 3)
