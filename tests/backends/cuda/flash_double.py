"""flash_attn_with_kvcache in torch. It enforces the contract of 2.8.3."""

import torch

from tests.backends.cuda.support import dense_attention


class FlashDouble:
    def __init__(self):
        self.calls = []

    def __call__(self, q, k_cache, v_cache, *, cache_seqlens, block_table, causal=False, window_size=(-1, -1)):
        (batch, _, heads, dim), (pages, page, kv_heads, _) = q.shape, k_cache.shape
        assert q.dtype == k_cache.dtype == v_cache.dtype and q.dtype in (torch.float16, torch.bfloat16)
        assert k_cache.shape == v_cache.shape == (pages, page, kv_heads, dim) and heads % kv_heads == 0
        assert page % 256 == 0 and dim % 8 == 0 and dim <= 256
        assert k_cache.stride(-1) == v_cache.stride(-1) == block_table.stride(-1) == 1
        assert torch.is_tensor(cache_seqlens) and cache_seqlens.shape == (batch,) and cache_seqlens.is_contiguous()
        assert cache_seqlens.dtype == block_table.dtype == torch.int32 and block_table.shape[0] == batch
        assert cache_seqlens.device == block_table.device == q.device == k_cache.device
        assert (
            block_table.min() >= 0 and block_table.max() < pages and cache_seqlens.max() <= block_table.shape[1] * page
        )
        assert causal and window_size[1] in (-1, 0)
        self.calls.append((batch, pages))
        window = window_size[0] + 1 or None  # flash-attn counts the keys before the query
        rows = [
            dense_attention(own, *(pool[table].flatten(0, 1)[:length] for pool in (k_cache, v_cache)), window)
            for own, table, length in zip(q, block_table.long(), cache_seqlens.tolist())
        ]
        return torch.stack(rows).to(q.dtype)
