"""The flash-attn call: against a double, and the real one where it imports."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from kvchat.backends.cuda import attention
from kvchat.backends.cuda.backend import CudaBackend
from kvchat.backends.cuda.flash import find_flash
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.selfcheck import TOLERANCES, largest_error
from kvchat.diagnostics.tiny import tiny_model
from tests.backends.cuda.flash_double import FlashDouble
from tests.backends.cuda.support import DEVICE, ON_GPU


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


@pytest.mark.parametrize(("spec", "kv_dtype"), [("paged:page_size=16", "auto"), ("paged", "f32")])
def test_triton_takes_what_flash_attn_cannot(backend, monkeypatch, spec, kv_dtype):
    monkeypatch.setattr(attention, "attend", triton := mock.Mock(wraps=attention.attend))
    strategy = parse_strategy(spec).attach(tiny_model(backend), 512, 1, kv_dtype)
    assert strategy.step([strategy.open()], [[1]]).isfinite().all()
    assert strategy.size == 16 and triton.called and not backend.flash.calls


@pytest.mark.skipif(not (ON_GPU and find_flash()), reason="needs a GPU and flash-attn")
def test_the_real_flash_attn():
    assert largest_error(CudaBackend(DEVICE, 2, "f16"), parse_strategy("paged")) < TOLERANCES["f16"]
