"""The flash-attn call: against a double that enforces the contract of 2.8.3, and the real one where it imports."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kvchat.backends.cuda.backend import CudaBackend
from kvchat.backends.cuda.flash import find_flash
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.selfcheck import TOLERANCES, largest_error
from kvchat.diagnostics.tiny import tiny_model
from tests.backends.cuda.support import DEVICE, ON_GPU, dense_attention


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


@pytest.fixture
def backend():
    backend = CudaBackend(DEVICE, 2, "f16")
    backend.flash = FlashDouble()
    # The double reads lengths on the host, which a real graph forbids.
    backend.trusts = {"flash-attn", "paged attention", "" if ON_GPU else "paged graph"}.__contains__
    return backend


def test_the_call_keeps_the_contract_and_computes_attention(backend):
    assert largest_error(backend, parse_strategy("paged")) < TOLERANCES["f16"]
    assert {pages for _, pages in backend.flash.calls} == {6}
    assert {batch for batch, _ in backend.flash.calls} == {1, 3 if ON_GPU else 4}


@pytest.mark.parametrize(
    ("version", "is_used"), [("2.7.4.post1", True), ("2.8.3.post2", True), ("2.8.4", False), ("2.10", False)]
)
def test_a_version_that_cannot_be_captured_is_left_out_with_a_notice(monkeypatch, caplog, version, is_used):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(__version__=version, flash_attn_with_kvcache=print))
    assert bool(find_flash()) == is_used != ("flash-attn<2.8.4" in caplog.text)


@pytest.mark.parametrize(("spec", "kv_dtype", "page"), [("paged:page_size=16", "auto", 16), ("paged", "f32", 16)])
def test_triton_takes_what_flash_attn_cannot(backend, spec, kv_dtype, page):
    strategy = parse_strategy(spec).attach(tiny_model(backend), 512, 1, kv_dtype)
    assert strategy.step([strategy.open()], [[1]]).isfinite().all()
    assert strategy.size == page and not backend.flash.calls


@pytest.mark.skipif(not (ON_GPU and find_flash()), reason="needs a GPU and flash-attn")
def test_the_real_flash_attn():
    assert largest_error(CudaBackend(DEVICE, 2, "f16"), parse_strategy("paged")) < TOLERANCES["f16"]
