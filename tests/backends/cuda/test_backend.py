"""The whole back end, and its self-check."""

import pytest
import torch

import kvchat
from kvchat.backends import reference
from kvchat.backends.cuda import elementwise, graphs
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.conformance import (
    CHECKS,
    random_programs_agree_with_recomputation,
    rows_of_a_ragged_batch_are_independent,
)
from kvchat.diagnostics.selfcheck import TOLERANCES, SelfCheck, largest_error
from kvchat.diagnostics.tiny import tiny_model
from tests.backends.cuda.support import ON_GPU, PRECISIONS, cuda_backend

STRATEGIES = ["paged", "static-masked", "block-mask-sliced"]


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_conformance(strategy, check):
    if not ON_GPU and strategy != "paged" and check is random_programs_agree_with_recomputation:
        pytest.skip("without a GPU these attend as the torch back end does, where the check runs")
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
def test_quantised_weights_and_cache():
    """q4 has matrices of both formats."""
    assert largest_error(cuda_backend("f16"), parse_strategy("paged"), "q8", "q4") < 2 * TOLERANCES["f16"]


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
        (reference.TorchBackend, "_unpack", "the weights.*`quantize='q4'`"),
        (reference, "TorchCache", "a cache of 64 tokens.*`context`"),
        (reference.TorchOps, "embed", "a pass of 2 tokens.*`max_batch`"),
        (graphs.Graphs, "step", "a decode graph.*`max_batch`"),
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
