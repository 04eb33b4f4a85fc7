"""Paged attention through flash-attn 2, where it is installed and its contract is met."""

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from kvchat.backends.torch_cache import CacheLayer, TorchCache

PAGE_MULTIPLE = 256


def find_flash() -> Callable[..., Tensor] | None:
    """flash-attn 4 has the same package name, but not this function."""
    try:
        return getattr(import_module("flash_attn"), "flash_attn_with_kvcache", None)
    except (ImportError, OSError):  # also a build for another torch
        return None


def flash_accepts(cache: TorchCache, dtype: torch.dtype, page_size: int) -> bool:
    """It takes other head sizes too, but then copies the whole cache in every call."""
    dim = cache.shape.head_dim
    alike = dtype == cache.layers[0].data.dtype != torch.float32
    return alike and page_size % PAGE_MULTIPLE == 0 and dim % 8 == 0 and dim <= 256


def flash_attention(
    kernel: Callable[..., Tensor],
    q: Tensor,
    cache: CacheLayer,
    table: Tensor,
    lengths: Tensor,
    page_size: int,
    counts: list[int],
    window: int | None,
) -> Tensor:
    """The new keys are already stored, so `lengths` are totals, and causality aligns to the end."""
    pages = cache.data.shape[1] // page_size
    keys, values = torch.unflatten(cache.data[:, : pages * page_size], 1, (pages, page_size))

    def attend(queries: Tensor, rows: slice) -> Tensor:
        return kernel(
            queries,
            keys,
            values,
            cache_seqlens=lengths[rows],  # never an int: 2.8.3 would expand that to the number of pages
            block_table=table[rows],
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
        ).flatten(0, 1)

    if len(set(counts)) == 1:
        return attend(torch.unflatten(q, 0, (len(counts), -1)), slice(None))
    return torch.cat([attend(own[None], slice(row, row + 1)) for row, own in enumerate(q.split(counts))])
