"""A plan as JSON, for the other ranks. A mask travels as the places where it flips, so its size hardly matters."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvchat.core.errors import UsageError
from kvchat.core.naming import naming
from kvchat.core.plan import AnyView, BlockMaskView, BlockRow, GroupPlan, MaskView, PagedView, Plan, View


def encode(plan: Plan) -> list[Any]:
    return [plan.tokens, plan.positions, plan.starts, plan.outputs, list(map(_encode_group, plan.groups))]


def decode(encoded: list[Any], heads: list[slice]) -> Plan:
    """Of a mask that differs from head to head, only its group's `heads` are kept."""
    tokens, positions, starts, outputs, groups = encoded
    return Plan(tokens, positions, starts, outputs, [_decode_group(own, *group) for own, group in zip(heads, groups)])


def _encode_group(group: GroupPlan) -> list[Any]:
    return [group.slots, [[window, *_encode_view(view)] for window, view in group.views.items()]]


def _decode_group(heads: slice, slots: list[int], views: list[Any]) -> GroupPlan:
    return GroupPlan(slots, {window: _decode_view(heads, *view) for window, *view in views})


def _encode_view(view: AnyView) -> list[Any]:
    if isinstance(view, MaskView):
        return ["mask", view.slabs, view.counts, _encode_mask(view.mask)]
    if isinstance(view, PagedView):
        return ["paged", view.page_size, view.table.tolist(), view.lengths.tolist(), view.counts, view.window]
    if not isinstance(view, BlockMaskView):
        raise UsageError(naming("A split model cannot read a {}. Drop {parallel}.", type(view).__name__))
    return ["blocks", *map(_encode_row, view.rows)]


def _decode_view(heads: slice, kind: str, *fields: Any) -> View:
    if kind == "mask":
        slabs, counts, mask = fields
        return MaskView(slabs, counts, _decode_mask(*mask))
    if kind == "paged":
        page_size, table, lengths, counts, window = fields
        return PagedView(page_size, _int32(table), _int32(lengths), counts, window)
    return BlockMaskView([_decode_row(heads, *row) for row in fields])


def _int32(values: list[Any]) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int32))


def _encode_mask(mask: Tensor) -> list[Any]:
    return [list(mask.shape), np.flatnonzero(np.diff(mask.numpy().ravel(), prepend=False)).tolist()]


def _decode_mask(shape: list[int], flips: list[int]) -> Tensor:
    runs = np.diff([0, *flips, math.prod(shape)])
    return torch.from_numpy(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(shape))


def _encode_row(row: BlockRow) -> list[Any]:
    """mask_mod is code and cannot be sent, so the table of its results is sent instead."""
    mask = row.numpy_mask
    visible = _encode_mask(row.visible(torch.arange(mask.seq_lengths[1])))
    return [row.slab, mask.BLOCK_SIZE, visible, *(each.tolist() for each in mask.lists)]


def _decode_row(heads: slice, slab: int, block_size: list[int], visible: list[Any], *lists: Any) -> BlockRow:
    from kvchat.backends.flex import table_mask  # imports torch._dynamo, which takes seconds

    tensors = [_decode_mask(*visible)[None], *map(_int32, lists)]
    own = [each if each.shape[1] == 1 else each[:, heads] for each in tensors]
    return BlockRow(slab, table_mask(own, (block_size[0], block_size[1])))
