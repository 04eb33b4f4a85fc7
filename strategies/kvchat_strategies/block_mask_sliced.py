"""One FlexAttention BlockMask for the whole context, built once and sliced for each pass.

A BlockMask can be indexed only by blocks of queries, but decoding has one query. For position p:

1. take block row p // block_size, which lists every block that p can need;
2. slicing discards mask_mod, so set it again, shifted: the kernel calls this query 0, not p;
3. slicing keeps the old seq_lengths, so set them to (1, capacity).

A chunk that crosses into the next block row is split there. Full blocks skip mask_mod, so one
row's lists are wrong for another row's queries. The same holds for any mask, shared or per head.

The mask is held in numpy, with torch's field names, so that the CPU path need not import torch.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kvchat.plugin import (
    BlockMaskView,
    BlockRow,
    MaskMod,
    NumpyBlockMask,
    SlabStrategy,
    Span,
    UsageError,
    as_block_lists,
    evaluate,
    on_tensors,
    require_at_least,
)

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

__all__ = ["BlockMaskSliced", "slice_block_mask"]

AnyBlockMask = TypeVar("AnyBlockMask", "BlockMask", NumpyBlockMask)


@dataclass(eq=False)
class BlockMaskSliced(SlabStrategy):
    """One fixed slab per sequence; attention reads the blocks that a BlockMask lists."""

    name = "block-mask-sliced"
    places_by_position = True
    block_size: int = 128
    window: int | None = None  # a token sees this many last positions, itself included,
    sinks: int = 0  # and this many first ones
    prefix: int = 0  # this many first positions see one another both ways
    mask_mod: MaskMod | None = None  # hides still more; it must broadcast, as elementwise code does

    def __post_init__(self) -> None:
        for option, least in (("block_size", 1), ("window", 1), ("sinks", 0), ("prefix", 0)):
            require_at_least(option, getattr(self, option), least)
        if self.sinks and not self.window:
            raise UsageError("sinks has no effect without a window. Add window=N.")

    @property
    def joint_prefix(self) -> int:
        return self.prefix

    @property
    def approximate(self) -> bool:
        return bool(self.window or self.prefix or self.mask_mod)

    @property
    def suits_drafts(self) -> bool:
        return True

    def set_up(self) -> int:
        if self.prefix >= self.context:
            raise UsageError(f"prefix={self.prefix} leaves no room in a context of {self.context}. Lower it.")
        if not self.context / 4096 <= self.block_size <= max(self.context, 128):
            raise UsageError(f"block_size={self.block_size} must cut the context into 1 to 4096 blocks. Change it.")
        self._masks = {window: self._build(self._visibility(window)) for window in self.cache_group.windows}
        return super().set_up()

    def _visibility(self, layer_window: int | None) -> MaskMod:
        # The masks outlive this call. If they held self, only the garbage collector could free the cache.
        window = self.window and min(self.window, self.context)  # a larger number may not fit a tensor
        sinks = min(self.sinks, self.context)
        prefix = self.prefix
        mask_mod = self.mask_mod and on_tensors(self.mask_mod)

        def visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
            seen = key <= query
            if window:
                seen = seen & ((key > query - window) | (key < sinks))
            if prefix:
                seen = seen | ((query < prefix) & (key < prefix))
            if layer_window:
                seen = seen & (key > query - layer_window)
            return seen & mask_mod(batch, head, query, key) if mask_mod else seen

        return visible

    def _build(self, mask_mod: MaskMod) -> NumpyBlockMask:
        """One block row at a time: create_block_mask would hold capacity x capacity booleans."""
        size = self.block_size
        blocks = -(-self.context // size)
        positions = np.arange(self.context, dtype=np.int32)
        some: list[Any] = []
        every: list[Any] = []
        for start in range(0, self.context, size):
            queries = positions[start : start + size]
            keys = positions[: max(start + size, self.prefix)]
            visible = evaluate(mask_mod, self.cache_group.heads, queries, keys)
            for found, reduce in ((some, np.any), (every, np.all)):
                columns = np.zeros((len(visible), blocks * size), dtype=np.bool_)
                columns[:, : len(keys)] = reduce(visible, axis=1)
                found.append(reduce(columns.reshape(-1, blocks, size), axis=2))  # [heads, blocks]
        listed = np.stack(some, 1)[None]  # [1, heads, rows, blocks]
        full = np.stack(every, 1)[None]
        return NumpyBlockMask(
            *as_block_lists(listed & ~full),
            *as_block_lists(full),
            BLOCK_SIZE=(size, size),
            mask_mod=mask_mod,
            seq_lengths=(self.context, self.context),
        )

    def select(self, spans: list[Span], window: int | None) -> BlockMaskView:
        mask = self._masks[window]
        rows = []
        for span in spans:
            start = span.start
            while start < span.stop:
                stop = min(span.stop, (start // self.block_size + 1) * self.block_size)
                rows.append(BlockRow(span.sequence.seat, slice_block_mask(mask, start, stop)))
                start = stop
        return BlockMaskView(rows)

    def draw(self, width: int) -> list[str]:
        lines = [f"{self.block_size} slots a block; the last token's row.  █ full  ▒ partial  · skipped"]
        for sequence in filter(len, self.sequences):
            last = Span(sequence, len(sequence) - 1, sequence.tokens[-1:])
            full, partial = self.select([last], self.cache_group.windows[0]).rows[0].blocks()
            row = "".join("█" if whole else "▒" if part else "·" for whole, part in zip(full, partial))
            label = f"slab {sequence.seat:<2} row {last.start // self.block_size:<3} "
            room = max(width - len(label), 1)
            lines += [(" " * len(label) if at else label) + row[at : at + room] for at in range(0, len(row), room)]
        return lines


def slice_block_mask(mask: AnyBlockMask, start: int, stop: int) -> AnyBlockMask:
    """The mask for the queries from `start` to `stop`, which lie in one block row."""
    # torch.compile would specialise its kernel on an int.
    shift = start if isinstance(mask, NumpyBlockMask) else mask.kv_indices.new_tensor(start)
    row = mask[:, :, start // mask.BLOCK_SIZE[0]]
    row.mask_mod = lambda batch, head, query, key: mask.mask_mod(batch, head, query + shift, key)
    row.seq_lengths = (stop - start, mask.seq_lengths[1])
    return row
