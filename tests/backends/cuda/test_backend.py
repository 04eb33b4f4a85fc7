"""The whole back end, and its self-check."""

import pytest
import torch

import kvchat
from kvchat.backends import reference
from kvchat.backends.cuda import elementwise, graphs
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.conformance import CHECKS, rows_of_a_ragged_batch_are_independent
from kvchat.diagnostics.selfcheck import TOLERANCES, SelfCheck, largest_error
from kvchat.diagnostics.tiny import tiny_model
from tests.backends.cuda.support import PRECISIONS, cuda_backend

STRATEGIES = ["paged", "static-masked", "block-mask-sliced"]


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_conformance(strategy, check):
    check(strategy, cuda_backend())


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", ["static-masked:align=right", "paged:page_size=5", "block-mask-sliced:block_size=12"]
)
def test_other_options_in_16_bits(strategy):
    backend = cuda_backend(PRECISIONS[-1])
    backend.chunk = 16  # so that some passes want no logits
    rows_of_a_ragged_batch_are_independent(strategy, backend)


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "kv_dtype"), [("q8", "auto"), ("q4", "q8")])
def test_quantised_weights_and_cache(quantize, kv_dtype):
    backend = cuda_backend("f16")
    backend.quantize = quantize
    assert largest_error(backend, parse_strategy("paged"), kv_dtype) < TOLERANCES["f16"] * (1 + (kv_dtype == "q8"))


@pytest.mark.parametrize("name", STRATEGIES[1:])
def test_only_paged_reads_a_q8_cache(name):
    strategy = parse_strategy(name).attach(tiny_model(cuda_backend()), 64, 1, "q8")
    with pytest.raises(kvchat.UsageError, match="only the paged kernel"):
        strategy.step([strategy.open()], [[1]])


@pytest.mark.slow
def test_every_fast_path_passes_its_self_check_once(monkeypatch):
    backend = cuda_backend(PRECISIONS[-1])
    checks = SelfCheck(backend, None, "auto")
    assert {name: checks.problem(name) for name in backend.fast_paths} == dict.fromkeys(backend.fast_paths, "")
    monkeypatch.setattr("kvchat.diagnostics.selfcheck.largest_error", None)
    assert all(map(SelfCheck(backend, None, "auto").passes, backend.fast_paths))
    assert not SelfCheck(cuda_backend("f32"), None, "auto").passes("gate")  # another type is checked anew


def broken_gate(both):
    raise RuntimeError("PTX assembly aborted")


def stale_replay(self, tensors):
    return self.function()


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault"),
    [
        ("gate", elementwise, "gate", lambda both: both[:, : both.shape[1] // 2].contiguous()),
        ("gate", elementwise, "gate", lambda both: both[:, : both.shape[1] // 2] * torch.nan),
        ("gate", elementwise, "gate", broken_gate),
        ("masked graph", graphs.Graph, "__call__", stale_replay),
    ],
)
def test_a_faulty_kernel_is_replaced_with_a_notice(monkeypatch, caplog, name, owner, attribute, fault):
    monkeypatch.setattr(owner, attribute, fault)
    backend = cuda_backend()
    backend.fast_paths = {name: backend.fast_paths[name]._replace(strategy="static-masked", beside=())}
    checks = SelfCheck(backend, None, "auto")
    backend.trusts = lambda asked: asked == name and checks.passes(name)
    assert largest_error(backend, parse_strategy("static-masked")) < TOLERANCES["f32"]
    assert caplog.text.count(f"Not using the {name} kernel") == 1


@pytest.mark.parametrize(
    ("owner", "attribute", "words"),
    [
        (reference.TorchBackend, "_unpack", "the weights.*-q q4"),
        (reference, "TorchCache", "a cache of 64 tokens.*--context"),
        (reference.TorchOps, "embed", "a pass of 2 tokens.*--max-batch"),
        (graphs.Graphs, "step", "a decode graph.*--max-batch"),
    ],
)
def test_running_out_of_memory_names_what_did_not_fit(monkeypatch, owner, attribute, words):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, attribute, exhausted)
    with pytest.raises(kvchat.ModelError, match=words):
        strategy = parse_strategy("paged").attach(tiny_model(cuda_backend()), 64)
        strategy.prefill([sequence := strategy.open()], [[1, 2]])
        strategy.step([sequence], [[3]])
