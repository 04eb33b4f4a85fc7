"""FlexAttention's BlockMask in numpy, and what is needed to build one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from kvchat_weights.arrays import Array, Either, Numpy, as_numpy, as_tensor, in_library_of, library_of

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

MaskMod = Callable[[Any, Any, Any, Any], Any]  # (batch, head, query, key) -> visible, all in the caller's library


@dataclass
class NumpyBlockMask:
    """Has BlockMask's fields and is sliced like one, but needs no torch. Its mask_mod takes either kind of array."""

    kv_num_blocks: Numpy  # int32 [1, 1 or heads, rows]: how many blocks mask_mod must decide
    kv_indices: Numpy  # int32 [1, 1 or heads, rows, blocks]: all block numbers, with those first
    full_kv_num_blocks: Numpy  # likewise, for the blocks that are all visible
    full_kv_indices: Numpy
    BLOCK_SIZE: tuple[int, int]
    mask_mod: MaskMod
    seq_lengths: tuple[int, int]

    @classmethod
    def from_torch(cls, mask: "BlockMask") -> "NumpyBlockMask":
        counts = as_numpy(mask.kv_num_blocks)
        indices = as_numpy(mask.kv_indices)
        full_counts = np.zeros_like(counts) if mask.full_kv_num_blocks is None else as_numpy(mask.full_kv_num_blocks)
        full_indices = np.zeros_like(indices) if mask.full_kv_indices is None else as_numpy(mask.full_kv_indices)
        mask_mod = on_tensors(mask.mask_mod)
        return cls(counts, indices, full_counts, full_indices, mask.BLOCK_SIZE, mask_mod, mask.seq_lengths)

    @property
    def lists(self) -> tuple[Numpy, Numpy, Numpy, Numpy]:
        return self.kv_num_blocks, self.kv_indices, self.full_kv_num_blocks, self.full_kv_indices

    def __getitem__(self, index: tuple[slice, slice, int]) -> "NumpyBlockMask":
        """One row of blocks."""
        batch, heads, row = index
        rows = (batch, heads, slice(row, row + 1))
        return replace(
            self,
            kv_num_blocks=self.kv_num_blocks[rows],
            kv_indices=self.kv_indices[rows],
            full_kv_num_blocks=self.full_kv_num_blocks[rows],
            full_kv_indices=self.full_kv_indices[rows],
        )

    def to_torch(self) -> "BlockMask":
        from torch.nn.attention.flex_attention import BlockMask

        counts, indices, full_counts, full_indices = map(as_tensor, self.lists)
        return BlockMask.from_kv_blocks(
            counts,
            indices,
            full_counts,
            full_indices,
            BLOCK_SIZE=self.BLOCK_SIZE,
            mask_mod=self.mask_mod,
            seq_lengths=self.seq_lengths,
            compute_q_blocks=False,  # only the backward pass needs them
        )


def on_tensors(mask_mod: MaskMod) -> MaskMod:
    """Lets a mask_mod that was written for torch take numpy arrays too."""

    def visible(batch: Array, head: Array, query: Array, key: Array) -> object:
        if isinstance(query, np.ndarray):
            return np.asarray(mask_mod(as_tensor(batch), as_tensor(head), as_tensor(query), as_tensor(key)))
        return mask_mod(batch, head, query, key)

    return visible


def evaluate(mask_mod: MaskMod, heads: int, queries: Either, keys: Either) -> Either:
    """bool [1 or heads, queries, keys]; 1 if the mask ignores the head. It gives the kind of array that it gets."""
    batch = in_library_of(keys, np.zeros((1, 1, 1), dtype=np.int64))
    head = in_library_of(keys, np.arange(heads)[:, None, None])
    visible = mask_mod(batch, head, queries[None, :, None], keys[None, None, :])
    shape = (len(visible) if visible.ndim else 1, len(queries), len(keys))
    table: Either = library_of(keys).broadcast_to(visible, shape)
    return table


def as_block_lists(blocks: Either) -> tuple[Either, Either]:
    """bool [..., blocks] as a BlockMask stores it: how many are set, and all block numbers, those first."""
    library = library_of(blocks)
    order = library.argsort(~blocks, axis=-1, stable=True)
    return blocks.sum(-1, dtype=library.int32), library.asarray(order, dtype=library.int32)
