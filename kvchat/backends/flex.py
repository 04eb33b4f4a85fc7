"""FlexAttention over a row sliced from a BlockMask.

The row's block lists go to the kernel as they are. Its mask_mod is evaluated on the host into a
table, so that every mask and position share one compiled kernel, whatever tensors they capture.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from kvchat.core.block_mask import as_block_lists
from kvchat.core.plan import BlockRow
from kvchat_weights.arrays import as_tensor

from .torch_cache import Attend, CacheLayer

# One cache entry for each shape, dtype and model in the process. Past the limit, torch stops compiling.
RECOMPILE_LIMIT = 256
KERNEL_BLOCK = 128
FEW_QUERIES = 8  # a draft's check is padded to this many
DECODE_ROWS = 64  # the most queries times heads of a group that the GPU's decode kernel is given

warnings.filterwarnings("ignore", "flex_attention called without torch.compile")


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def table_mask(tensors: list[Tensor], block_size: tuple[int, int]) -> BlockMask:
    """From kernel_inputs(), which may be stacked along the batch."""
    visible, counts, indices, full_counts, full_indices = tensors

    def shared(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return visible[batch, 0, query, key]

    def per_head(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return visible[batch, head, query, key]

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


def kernel_inputs(row: BlockRow, fixed_shapes: bool) -> tuple[list[Tensor], tuple[int, int]]:
    """The table, bool [1, 1 or heads, queries, keys], and the four block lists; then their block size.

    With `fixed_shapes`, the queries are padded to one of three counts: one, a few, or a whole block. Otherwise the
    keys end with the last listed block, because eager mode ignores the lists and scores every key that it is given.
    """
    mask = row.numpy_mask
    queries, keys = mask.seq_lengths
    size = mask.BLOCK_SIZE
    if not fixed_shapes:
        full, in_part = row.blocks()
        keys = int(row.columns(full | in_part).max(initial=0)) + 1
    visible = row.visible(torch.arange(keys))[None]
    lists = [as_tensor(each) for each in mask.lists]
    if fixed_shapes and (size[0] % KERNEL_BLOCK or size[1] % KERNEL_BLOCK):  # the GPU's tiles must divide a block
        size = (size[0] + -size[0] % KERNEL_BLOCK, KERNEL_BLOCK)
        seen = torch.unflatten(F.pad(visible.any(2, keepdim=True), (0, -keys % size[1])), 3, (-1, size[1])).any(4)
        lists = list(as_block_lists(seen))
        lists += [torch.zeros_like(each) for each in lists]  # the CPU's decode kernel needs lists of full blocks
    if fixed_shapes and queries > 1:
        padded = FEW_QUERIES if queries <= FEW_QUERIES else size[0]
        visible = F.pad(visible, (0, 0, 0, padded - queries))
    return [each.clone(memory_format=torch.contiguous_format) for each in (visible, *lists)], size


def flex(q: Tensor, kv: Tensor, sinks: Tensor | None, mask: BlockMask, compiled: bool, stages: int | None) -> Tensor:
    """q [batch, queries, heads, dim], kv [2, batch, keys, kv heads, dim], sinks [batch, queries, heads].

    The mask may have more queries.
    """
    keys, values = kv.to(q.dtype).transpose(2, 3)
    queries = q.shape[1]
    padded_queries = mask.seq_lengths[0]
    groups = torch.unflatten(q, 2, (keys.shape[1], -1))  # [batch, queries, kv heads, group, dim]
    group = groups.shape[3]

    # Only the decode kernel splits the keys. It takes one mask for all heads, and groups that are a power of two.
    padded_group = 1 << (group - 1).bit_length()
    options: dict[str, object] = {}
    if not compiled or mask.kv_indices.shape[1] > 1 or padded_queries * padded_group > DECODE_ROWS:
        padded_group = group
        options["FORCE_USE_FLEX_ATTENTION"] = True
        if stages:
            options["num_stages"] = stages

    if padded_group > group or padded_queries > queries:
        groups = F.pad(groups, (0, 0, 0, padded_group - group, 0, 0, 0, padded_queries - queries))
    heads = groups.flatten(2, 3).transpose(1, 2).clone(memory_format=torch.contiguous_format)
    attend: Any = _compiled() if compiled else flex_attention
    attend = partial(attend, block_mask=mask, enable_gqa=True, kernel_options=options if q.is_cuda else None)

    def unpadded(by_head: Tensor) -> Tensor:
        return torch.unflatten(by_head.transpose(1, 2), 2, (-1, padded_group))[:, :queries, :, :group].flatten(2, 3)

    with dynamo_config.patch(recompile_limit=RECOMPILE_LIMIT):
        if sinks is None:
            return unpadded(attend(heads, keys, values))
        out, totals = attend(heads, keys, values, return_aux=AuxRequest(lse=True))
    return (unpadded(out) * (unpadded(totals.lse) - sinks).sigmoid()[..., None]).to(q.dtype)


def over_block_row(row: BlockRow, device: torch.device, compiled: bool, stages: int | None) -> Attend:
    tensors, block_size = kernel_inputs(row, fixed_shapes=compiled)
    mask = table_mask([each.to(device) for each in tensors], block_size)
    first = row.slab * row.numpy_mask.seq_lengths[1]
    slots = slice(first, first + mask.seq_lengths[1])

    def attend(q: Tensor, kv: CacheLayer, sinks: Tensor | None) -> Tensor:
        return flex(q[None], kv.take(slots)[:, None], None if sinks is None else sinks[None], mask, compiled, stages)[0]

    return attend
