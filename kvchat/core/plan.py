"""What one forward pass computes, writes and reads.

The cache is a row of numbered slots, each holding one token's keys and values for every layer.
A strategy decides which slots a pass writes and, through a view, which it reads. The views' tensors
are on the host; a back end moves what it needs.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (batch, head, query, key) -> visible
_NO_MASK = np.empty((1, 1, 0), dtype=np.bool_)


class Segment(NamedTuple):
    """Any view comes down to these: the next few queries read `slots`, of which `mask` covers the last."""

    slots: NDArray[np.int64]
    mask: NDArray[np.bool_]  # [1 or heads, queries, masked slots]


@dataclass(frozen=True)
class MaskView:
    """Each sequence reads its whole slab, and a mask hides most of it."""

    slabs: list[int]  # for each sequence; slab i is the slots from i * capacity
    counts: list[int]  # queries in each sequence
    mask: Tensor  # bool [tokens, capacity]

    def segments(self) -> Iterator[Segment]:
        capacity = self.mask.shape[1]
        for slab, rows in zip(self.slabs, self.mask.split(self.counts)):
            yield Segment(np.arange(slab * capacity, (slab + 1) * capacity), rows.numpy()[None])


@dataclass(frozen=True)
class PagedView:
    """Each sequence reads its pages, causally, up to its length."""

    page_size: int
    table: Tensor  # int32 [sequences, most pages]; page i is the slots from i * page_size
    lengths: Tensor  # int32 [sequences], the new tokens included
    counts: list[int]  # queries in each sequence: its last positions
    window: int | None = None

    def segments(self, most_queries: int = 32) -> Iterator[Segment]:
        for pages, length, count in zip(self.table.numpy(), self.lengths.tolist(), self.counts):
            slots = (pages[:, None].astype(np.int64) * self.page_size + np.arange(self.page_size)).ravel()
            window = self.window or length
            if count == 1:  # as below, but this runs for every token
                yield Segment(slots[max(length - window, 0) : length], _NO_MASK)
                continue
            for start in range(length - count, length, most_queries):
                stop = min(start + most_queries, length)
                # All of these queries see the keys from `shared` to `start`; only the two edges need a mask.
                oldest = max(start + 1 - window, 0)
                shared = min(max(stop - window, 0), start + 1)
                edges = np.concatenate((np.arange(oldest, shared), np.arange(start + 1, stop)))
                distance = np.arange(start, stop)[:, None] - edges
                mask = (distance >= 0) & (distance < window)
                yield Segment(np.concatenate((slots[shared : start + 1], slots[edges])), mask[None])


@dataclass(frozen=True)
class BlockRow:
    """Consecutive queries of one sequence that share one row of a BlockMask."""

    slab: int
    mask: "BlockMask"  # that row alone: seq_lengths is (queries, capacity), and mask_mod counts from the first query

    def blocks(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which blocks are full for every head, and which others some head reads."""

        def listed(counts: Tensor | None, indices: Tensor | None) -> NDArray[np.bool_]:
            chosen = np.zeros(self.mask.kv_indices.shape[1::2], dtype=np.bool_)  # [heads, blocks]
            if counts is not None and indices is not None:
                for head, (count, order) in enumerate(zip(counts.numpy()[0, :, 0], indices.numpy()[0, :, 0])):
                    chosen[head, order[:count]] = True
            return chosen

        full = listed(self.mask.full_kv_num_blocks, self.mask.full_kv_indices)
        partial = listed(self.mask.kv_num_blocks, self.mask.kv_indices)
        return np.all(full, axis=0), np.any(full | partial, axis=0) & ~np.all(full, axis=0)

    def columns(self, blocks: NDArray[np.bool_]) -> NDArray[np.int64]:
        size = self.mask.BLOCK_SIZE[1]
        columns = (np.flatnonzero(blocks)[:, None] * size + np.arange(size)).ravel()
        return columns[columns < self.mask.seq_lengths[1]]

    def visible(self, columns: Tensor) -> Tensor:
        heads = self.mask.kv_indices.shape[1]
        return evaluate(self.mask.mask_mod, heads, torch.arange(self.mask.seq_lengths[0]), columns)


@dataclass(frozen=True)
class BlockMaskView:
    """Each query reads the blocks of its slab that its row of a BlockMask lists."""

    rows: list[BlockRow]

    def segments(self) -> Iterator[Segment]:
        for row in self.rows:
            full, partial = map(row.columns, row.blocks())
            slots = np.concatenate((full, partial)) + row.slab * row.mask.seq_lengths[1]
            yield Segment(slots, row.visible(torch.from_numpy(partial)).contiguous().numpy())


View = MaskView | PagedView | BlockMaskView


@dataclass(frozen=True)
class PartialView:
    """Those keys of a view that one rank holds. No strategy makes one."""

    parts: list[Segment]

    def segments(self) -> Iterator[Segment]:
        return iter(self.parts)


@dataclass(frozen=True)
class Plan:
    """The tokens of all sequences, packed one after another."""

    tokens: list[int]
    positions: list[int]
    slots: list[int]  # where each token's keys and values go
    outputs: list[int]  # the tokens whose logits are wanted
    views: Mapping[int | None, View | PartialView]  # for each sliding window of the layers; None is unlimited
    drawn: Tensor | None = None  # the first tokens, if they are still on the device; `tokens` has zeros there


def whole_text_plan(windows: tuple[int | None, ...], tokens: list[int], outputs: int) -> Plan:
    """One causal pass over a text, into the first slots of a cache."""
    positions = list(range(len(tokens)))
    views: dict[int | None, View] = {}
    for window in windows:
        causal = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril_()
        views[window] = MaskView([0], [len(tokens)], causal.triu_(1 - window) if window else causal)
    return Plan(tokens, positions, positions, positions[-outputs:], views)


def evaluate(mask_mod: MaskMod, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
    """bool [1 or heads, queries, keys]; 1 if the mask ignores the head."""
    batch = torch.zeros(1, 1, 1, dtype=torch.int64)
    head = torch.arange(heads)[:, None, None]
    visible = mask_mod(batch, head, queries[None, :, None], keys[None, None, :])
    return visible.expand(len(visible) if visible.ndim else 1, len(queries), len(keys))


def as_block_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """bool [..., blocks] as a BlockMask stores it: how many are set, and all block numbers, those first."""
    return blocks.sum(-1, dtype=torch.int32), (~blocks).argsort(dim=-1, stable=True).int()
