"""FlexAttention over a row sliced from a BlockMask.

The row's block lists go to the kernel as they are. Its mask_mod is evaluated on the host into a
table, so that every mask and position share one compiled kernel, whatever tensors they capture.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ..plan import BlockRow
from .attention import Attend

# One cache entry for each shape, dtype and model in the process. Past the limit, torch stops compiling.
RECOMPILE_LIMIT = 256

warnings.filterwarnings("ignore", "flex_attention called without torch.compile")


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def table_mask(lists: list[Tensor], visible: Tensor, block_size: tuple[int, int]) -> BlockMask:
    """From block_lists() and bool [batch, 1 or heads, queries, keys]."""

    def shared(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return visible[batch, 0, query, key]

    def per_head(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return visible[batch, head, query, key]

    counts, indices, full_counts, full_indices = lists
    return BlockMask.from_kv_blocks(
        counts,
        indices,
        full_counts,
        full_indices,
        BLOCK_SIZE=block_size,
        mask_mod=shared if visible.shape[1] == 1 else per_head,
        seq_lengths=(visible.shape[2], visible.shape[3]),
        compute_q_blocks=False,
    )


def block_lists(mask: BlockMask) -> list[Tensor]:
    """The CPU's decode kernel needs lists of full blocks, even empty ones."""
    partial = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return partial + [torch.zeros_like(each) for each in partial]
    return [*partial, mask.full_kv_num_blocks, mask.full_kv_indices]


def flex(q: Tensor, kv: Tensor, mask: BlockMask, compiled: bool) -> Tensor:
    """q [batch, queries, heads, dim], kv [2, batch, keys, kv heads, dim]."""
    keys, values = kv.to(q.dtype).transpose(2, 3)
    # The GPU's decode kernel cannot take a group's worth of many queries.
    options = {"FORCE_USE_FLEX_ATTENTION": True} if q.is_cuda and q.shape[1] > 1 else None
    with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
        attend: Any = _compiled() if compiled else flex_attention
        heads = q.transpose(1, 2).clone(memory_format=torch.contiguous_format)
        out: Tensor = attend(heads, keys, values, block_mask=mask, enable_gqa=True, kernel_options=options)
    return out.transpose(1, 2)


def over_block_row(row: BlockRow, device: torch.device, compiled: bool) -> Attend:
    queries, capacity = row.mask.seq_lengths
    full, partial = row.blocks()
    # Compiled, there are two shapes: one query, or a block of them. Eager mode ignores the block
    # lists and scores every key that it is given, so it is given none past the last listed block.
    padding = row.mask.BLOCK_SIZE[0] - queries if compiled and queries > 1 else 0
    keys = capacity if compiled else int(row.columns(full | partial).max(initial=0)) + 1
    visible = F.pad(row.visible(torch.arange(keys)), (0, 0, 0, padding))[None].contiguous().to(device)
    lists = [each.clone(memory_format=torch.contiguous_format).to(device) for each in block_lists(row.mask)]
    mask = table_mask(lists, visible, row.mask.BLOCK_SIZE)
    slots = slice(row.slab * capacity, row.slab * capacity + keys)
    return lambda q, kv: flex(F.pad(q, (0, 0, 0, 0, 0, padding))[None], kv[:, None, slots], mask, compiled)[0, :queries]
