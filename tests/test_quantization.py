import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import kvchat
from kvchat import assemble, tensor_file
from kvchat.backends.base import CacheShape
from kvchat.backends.choose import choose_backend
from kvchat.backends.native import _core
from kvchat.formats import quantize
from tests.support import BACKENDS, REAL_MODEL, STRATEGIES, oracle_logprobs, random_ids, run_through, write_checkpoint
from tests.test_native import each_instruction_set, run_on

FORMATS = ["q8", "q4"]


def mean_kl(expected, actual):
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


@given(rows=st.integers(1, 5), inputs=st.integers(1, 100), size=st.sampled_from([0, 1e-3, 1, 300]), shift=st.booleans())
def test_every_weight_is_within_a_step_of_its_code(rows, inputs, size, shift):
    weight = (torch.randn(rows, inputs, generator=torch.Generator().manual_seed(inputs)) + 9 * shift) * size
    top = float(weight.abs().max())
    assert (quantize(weight, "q8").values() - weight).abs().max() <= top / 240 + 1e-7
    assert (quantize(weight, "q4").values() - weight).abs().max() <= top / 6 + 1e-6


@each_instruction_set
@pytest.mark.parametrize("format", FORMATS)
@given(rows=st.integers(1, 13), outputs=st.integers(1, 50), inputs=st.integers(1, 130), gated=st.booleans())
def test_integer_kernels_compute_with_the_defined_weights(backend, format, rows, outputs, inputs, gated):
    torch.manual_seed(0)
    x = torch.randint(-127, 128, (rows, inputs)) / 127
    x[:, ::32] = 1  # so that rounding the activations loses nothing
    parts = [quantize(torch.randn(outputs, inputs) / 8, format) for _ in range(1 + gated)]
    matrix, products = backend.pack_matrix(parts, None, gated), [x @ part.values().T for part in parts]
    actual = run_on(backend, x, lambda ops, x: ops.gated_linear(x, matrix) if gated else ops.linear(x, matrix))
    expected = F.silu(products[0]) * products[1] if gated else products[0]
    torch.testing.assert_close(actual, expected, atol=1e-2 if format == "q8" else 1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in _core.instruction_sets(), reason="needs AVX2")
def test_the_standalone_kernel_check_passes_on_this_processor(tmp_path):
    """`make neon-check` runs the same program for Arm."""
    csrc = Path(__file__).parent.parent / "kvchat/backends/native/csrc"
    flags = ["-std=c++17", "-O1", "-mavx2", "-mfma", "-mf16c", "-DKVCHAT_ISA=avx2", f"-I{csrc}"]
    sources = [csrc / "kernels.cpp", Path(__file__).with_name("kernel_check.cpp")]
    subprocess.run(["c++", *flags, *sources, "-o", tmp_path / "check"], check=True)
    assert " 0 failed" in subprocess.run([tmp_path / "check"], capture_output=True, text=True).stdout


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("strategy", [*STRATEGIES, "static-masked:align=right"])
def test_a_q8_cache_stays_close_through_forks_and_rolls(tiny, backend, strategy):
    cache, ids = kvchat.load(tiny, strategy=strategy, backend=backend, kv_dtype="q8").strategy, random_ids(150)
    cache.prefill([long := cache.open()], [ids[:149]])
    cache.truncate(short := cache.fork(long), 37)
    actual = cache.step([long, short], [ids[149:], ids[37:38]])[:, 0].log_softmax(-1)
    assert 0 < mean_kl(oracle_logprobs(tiny, ids)[[149, 37]], actual) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_copying_a_q8_cache_loses_nothing_more(backend):
    cache, content = (
        choose_backend(backend, None, 1).allocate(CacheShape(2, 2, 6, "q8"), 80),
        torch.randn(30, 2, 2, 2, 6),
    )
    cache.write(3, content)
    cache.copy(3, 41, 30)
    torch.testing.assert_close(cache.read(3, 33), content, atol=0.02, rtol=0)
    torch.testing.assert_close(cache.read(41, 71), cache.read(3, 33))


@pytest.mark.parametrize("format", FORMATS)
def test_back_ends_agree_on_quantised_weights(tiny, format):
    native, plain = (
        run_through(kvchat.load(tiny, backend=name, quantize=format).strategy, random_ids(40), 9) for name in BACKENDS
    )
    assert mean_kl(plain, native) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(("format", "limit"), [("q8", 0.01), ("q4", 0.4)])
def test_quantised_quality_on_the_real_model(format, limit):
    """Only against gross faults: a model this small suffers at 4 bits. benchmarks.quality has the figures."""
    engine = kvchat.load(REAL_MODEL, quantize=format, max_batch=1)
    ids = engine._prompter.encode("Explain why the sky is blue, and why sunsets are red, to a child of seven.")
    actual = engine.strategy.step([engine.strategy.open()], [ids])[0].log_softmax(-1)
    assert mean_kl(oracle_logprobs(REAL_MODEL, ids)[1:], actual[1:]) < limit


@pytest.fixture
def load_q4(editable, monkeypatch):
    """Returns the logits, and how many matrices had to be quantised."""
    made = []
    monkeypatch.setattr(assemble, "quantize", lambda *arguments: made.append(1) or quantize(*arguments))

    def load():
        made.clear()
        return run_through(kvchat.load(editable, quantize="q4").strategy, [5, 6, 7], 1).tolist(), len(made)

    return load


def test_stored_weights_are_reused_and_damaged_ones_rebuilt(load_q4, home):
    logits, made = load_q4()
    assert made == 16 and load_q4() == (logits, 0)
    flipped, cut, swapped, other, *_ = sorted(home.rglob("*proj*.safetensors"))
    data = flipped.read_bytes()
    flipped.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    cut.write_bytes(cut.read_bytes()[:200])
    swapped.write_bytes(other.read_bytes())
    assert load_q4() == (logits, 3) and load_q4() == (logits, 0)


def test_other_weights_in_the_same_place_are_quantised_anew(load_q4, editable):
    logits, _ = load_q4()
    write_checkpoint(editable, dtype=torch.float16)
    assert load_q4()[1] == 16 and load_q4()[0] != logits


def test_a_full_disk_only_costs_time(load_q4, home, monkeypatch, caplog):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tensor_file, "save_file", full)
    assert load_q4() == load_q4() and caplog.text.count("No space left") == 2
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_users_can_see_and_clear_the_cache(cli, home):
    assert cli("compare", "-q", "q8", "--prompt-tokens", 4, "-n", 1).out.count("approximate") == 3
    assert "weights/tiny" in cli("cache").out
    assert cli("cache", "--clear").status == 0 and not list(home.rglob("*.safetensors"))
