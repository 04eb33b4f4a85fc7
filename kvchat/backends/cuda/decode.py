"""Attention for a decode step, split into host tensors and a function of them, as a graph needs it.

Rows are padded to a bucket. The slab views attend over the first few slabs in place, one query
for each, since gathering the slabs of a batch would copy them.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.backends.attention import masked_attention
from kvchat.backends.torch_cache import Attend, CacheLayer
from kvchat.core.plan import BlockMaskView, MaskView, PagedView


class Staged(NamedTuple):
    tensors: list[Tensor]  # on the host; new for every step
    bind: Callable[[list[Tensor]], Attend]  # from their copies on the device
    constants: Hashable  # all else that `bind` depends on


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


def stage_paged(view: PagedView, rows: int, kernel: Callable[[PagedView], Attend]) -> Staged:
    """A padding row reads one slot of page 0."""
    width = bucket(max(view.table.shape[1], -(-1024 // view.page_size)))
    table = F.pad(view.table, (0, width - view.table.shape[1], 0, rows - len(view.table)))
    lengths = F.pad(view.lengths, (0, rows - len(view.lengths)), value=1)
    page_size = view.page_size
    window = view.window

    def bind(on_device: list[Tensor]) -> Attend:
        return kernel(PagedView(page_size, on_device[0], on_device[1], [1] * rows, window))

    return Staged([table, lengths], bind, (page_size, window))


def _stage_slabs(
    slabs: list[int],
    rows: int,
    slab_count: int,
    capacity: int,
    per_row: list[Tensor],
    bind: Callable[[list[Tensor]], Callable[[Tensor, Tensor], Tensor]],
    constants: Hashable,
) -> Staged:
    """Reorders `per_row` tensors by slab. An idle slab repeats row 0, and its result is never picked."""
    covered = min(bucket(max(slabs) + 1), slab_count)
    slab_of_row = torch.tensor(slabs + slabs[:1] * (rows - len(slabs)))
    row_of_slab = torch.zeros(covered).long()
    row_of_slab[slabs] = torch.arange(len(slabs))

    def bind_slabs(on_device: list[Tensor]) -> Attend:
        to_rows, to_slabs, *own = on_device
        attend = bind(own)

        def run(q: Tensor, cache: CacheLayer) -> Tensor:
            kv = torch.unflatten(cache.take(slice(covered * capacity)), 1, (covered, capacity))
            return attend(q.index_select(0, to_slabs)[:, None], kv)[:, 0].index_select(0, to_rows)

        return run

    return Staged([slab_of_row, row_of_slab, *(each[row_of_slab] for each in per_row)], bind_slabs, constants)


def stage_masked(view: MaskView, rows: int, slots: int, dtype: torch.dtype) -> Staged:
    capacity = view.mask.shape[1]
    # SDPA would turn a boolean mask into this in every layer.
    bias = torch.zeros(view.mask.shape, dtype=dtype).masked_fill_(~view.mask, -torch.inf)[:, None]

    def bind(on_device: list[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda q, kv: masked_attention(q, kv, on_device[0])

    return _stage_slabs(view.slabs, rows, slots // capacity, capacity, [bias], bind, None)


def stage_block_rows(view: BlockMaskView, rows: int, slots: int, compiled: bool) -> Staged:
    from kvchat.backends.flex import flex, kernel_inputs, table_mask

    capacity = view.rows[0].mask.seq_lengths[1]
    each_row = [kernel_inputs(row, True) for row in view.rows]
    per_row = [torch.cat(same) for same in zip(*(tensors for tensors, _ in each_row))]
    block_size = each_row[0][1]

    def bind(on_device: list[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        mask = table_mask(on_device, block_size)
        return lambda q, kv: flex(q, kv, mask, compiled)

    return _stage_slabs([row.slab for row in view.rows], rows, slots // capacity, capacity, per_row, bind, block_size)
