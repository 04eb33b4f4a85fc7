"""Paged attention through flash-attn 2, where it is installed and its contract is met."""

import logging
from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from kvchat.backends.torch_cache import Attend, CacheLayer, TorchCache

log = logging.getLogger(__name__)

PAGE_MULTIPLE = 256
TOO_NEW = "2.8.4"  # from this version on it reads the lengths on the host, which a CUDA graph does not allow


def find_flash() -> Callable[..., Tensor] | None:
    """flash-attn 4 has the same package name, but not this function."""
    try:
        package = import_module("flash_attn")
    except (ImportError, OSError):  # also a build for another torch
        return None
    kernel: Callable[..., Tensor] | None = getattr(package, "flash_attn_with_kvcache", None)
    if kernel and TorchVersion(package.__version__) >= TOO_NEW:
        log.warning("Not using flash-attn %s. Install `flash-attn<%s` to use it.", package.__version__, TOO_NEW)
        return None
    return kernel


def flash_accepts(cache: TorchCache, dtype: torch.dtype, page_size: int) -> bool:
    """flash-attn takes other head sizes too, but then copies the whole cache in every call."""
    dim = cache.group.head_dim
    alike = dtype == cache.layers[0].data.dtype != torch.float32
    has_sinks = any(spec.has_sinks for spec in cache.group.layers.values())
    return alike and not has_sinks and page_size % PAGE_MULTIPLE == 0 and dim % 8 == 0 and dim <= 256


def flash_attention(
    kernel: Callable[..., Tensor], page_size: int, window: int | None, table: Tensor, lengths: Tensor, counts: list[int]
) -> Attend:
    """The new keys are already stored, so the lengths are totals, and causality aligns to the end."""

    def over_rows(queries: Tensor, cache: CacheLayer, rows: slice) -> Tensor:
        pages = cache.data.shape[1] // page_size
        keys, values = torch.unflatten(cache.data[:, : pages * page_size], 1, (pages, page_size))
        return kernel(
            queries,
            keys,
            values,
            cache_seqlens=lengths[rows],  # never an int: 2.8.3 would expand that to the number of pages
            block_table=table[rows],
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
        ).flatten(0, 1)

    def attend(q: Tensor, cache: CacheLayer, sinks: Tensor | None) -> Tensor:
        assert sinks is None
        if len(set(counts)) == 1:
            return over_rows(torch.unflatten(q, 0, (len(counts), -1)), cache, slice(None))
        return torch.cat([over_rows(own[None], cache, slice(row, row + 1)) for row, own in enumerate(q.split(counts))])

    return attend
