"""Attention for a decode step, split into host tensors and a function of them, as a graph needs it.

Every sequence has the same few queries, and sequences are padded to a bucket.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.backends.attention import by_head
from kvchat.backends.torch_cache import Attend, CacheLayer
from kvchat.core.plan import BlockMaskView, MaskView, PagedView, RaggedView
from kvchat_weights.arrays import as_tensor

PagedKernel = Callable[[Tensor, Tensor, list[int]], Attend]  # from a view's table and lengths on the device, and counts


class Staged(NamedTuple):
    tensors: list[Tensor]  # on the host; new for every step
    bind: Callable[[list[Tensor]], Attend]  # from their copies on the device
    constants: Hashable  # all else that `bind` depends on


def bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _padded(view: PagedView | RaggedView) -> list[Tensor]:
    """Its table and lengths. A padding sequence reads the start of page 0."""
    sequences, pages = view.table.shape[-2:]
    padding = bucket(sequences) - sequences
    width = bucket(max(pages, -(-1024 // view.page_size)))
    table = F.pad(as_tensor(view.table), (0, width - pages, 0, padding))
    return [table, F.pad(as_tensor(view.lengths), (0, padding), value=view.counts[0])]


def stage_paged(view: PagedView | RaggedView, kernel: PagedKernel) -> Staged:
    def over(table: Tensor, lengths: Tensor) -> Attend:
        return kernel(table.flatten(0, -2), lengths.flatten(), view.counts[:1] * lengths.numel())

    def bind(on_device: list[Tensor]) -> Attend:
        if isinstance(view, RaggedView):
            return by_head(list(map(over, *on_device)).__getitem__)
        return over(*on_device)

    return Staged(_padded(view), bind, (view.page_size, view.window))


def stage_masked(view: MaskView, kernel: Callable[[Tensor, list[int], Tensor], Attend]) -> Staged:
    """A padding sequence sees nothing of slab 0."""
    padding = bucket(len(view.slabs)) - len(view.slabs)
    slabs = torch.tensor(view.slabs + [0] * padding, dtype=torch.int32)
    mask = F.pad(view.mask, (0, 0, 0, padding * view.counts[0]))

    def bind(on_device: list[Tensor]) -> Attend:
        return kernel(on_device[0], view.counts[:1] * len(slabs), on_device[1])

    return Staged([slabs, mask], bind, None)


def stage_block_rows(view: BlockMaskView, slots: int, compiled: bool, stages: int | None) -> Staged:
    """Attends over the first few slabs in place, since gathering those of a batch would copy them."""
    from kvchat.backends.flex import flex, kernel_inputs, table_mask

    queries, capacity = view.rows[0].numpy_mask.seq_lengths
    slabs = [row.slab for row in view.rows]
    covered = min(bucket(max(slabs) + 1), slots // capacity)
    slab_of_row = torch.tensor(slabs + slabs[:1] * (bucket(len(slabs)) - len(slabs)))
    row_of_slab = torch.zeros(covered, dtype=torch.int64)
    row_of_slab[slabs] = torch.arange(len(slabs))

    each_row = [kernel_inputs(row, fixed_shapes=True) for row in view.rows]
    block_size = each_row[0][1]
    by_slab = []
    for same in zip(*(tensors for tensors, _ in each_row)):
        by_slab.append(same[0].new_zeros(covered, *same[0].shape[1:]))  # an idle slab lists no block
        by_slab[-1][slabs] = torch.cat(same)

    def bind(on_device: list[Tensor]) -> Attend:
        to_rows, to_slabs, *own = on_device
        mask = table_mask(own, block_size)

        def as_slabs(tokens: Tensor) -> Tensor:
            return torch.unflatten(tokens, 0, (-1, queries)).index_select(0, to_slabs)

        def attend(q: Tensor, cache: CacheLayer, sinks: Tensor | None) -> Tensor:
            kv = torch.unflatten(cache.take(slice(covered * capacity)), 1, (covered, capacity))
            out = flex(as_slabs(q), kv, None if sinks is None else as_slabs(sinks), mask, compiled, stages)
            return out.index_select(0, to_rows).flatten(0, 1)

        return attend

    return Staged([slab_of_row, row_of_slab, *by_slab], bind, block_size)
