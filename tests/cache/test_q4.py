"""The 4-bit cache."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvchat
from kvchat.backends.choose import choose_backend
from kvchat.core.kv_formats import dequantize_pairs, quantize_pairs
from tests.plans import group_of
from tests.support import BACKENDS, STRATEGIES, oracle_logprobs, random_ids, run_through

HEAD_DIMS = st.sampled_from([8, 12, 20, 24, 64, 80, 128])


def pairs(head_dim, seed, slots=40):
    return np.random.default_rng(seed).standard_normal((2, slots, 3, head_dim), dtype=np.float32)


def round_trip(content):
    return dequantize_pairs(*quantize_pairs(content, "q4"), "q4", content.shape[-1])


@given(HEAD_DIMS, st.integers(0, 99), st.sampled_from([0.01, 1, 300]))
def test_errors_are_those_of_6_and_4_bits_and_a_second_trip_adds_none(head_dim, seed, scale):
    content = pairs(head_dim, seed) * np.float32(scale)
    once = round_trip(content)
    key_error, value_error = ((once - content) / scale).reshape(2, -1).std(axis=1)
    assert key_error < 0.035 and value_error < 0.13
    np.testing.assert_allclose(round_trip(once), once, atol=1e-5 * scale)
    np.testing.assert_allclose(round_trip(torch.from_numpy(content)).numpy(), once, atol=0.5 * scale)


def test_the_rotation_spares_small_channels_beside_a_large_one():
    content = pairs(64, 0)
    content[..., 5] = 40
    unrotated_error = 40 / 8 / 12**0.5
    assert (round_trip(content) - content)[1].std() < unrotated_error / 3


@pytest.mark.parametrize("head_dim", [64, 128])
def test_it_takes_under_a_third_of_f16s_bytes(head_dim):
    assert 3 * group_of(2, 2, head_dim, "q4").slot_bytes <= group_of(2, 2, head_dim, "f16").slot_bytes


@pytest.mark.parametrize("kv_dtype", ["f16", "q8", "q4"])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("head_dim", [20, 64])
def test_copies_and_gathers_lose_nothing(backend, head_dim, kv_dtype):
    cache = choose_backend(backend, None, 2).allocate(group_of(1, 3, head_dim, kv_dtype), 100)
    cache.write(3, np.moveaxis(pairs(head_dim, 0), 0, 1)[:, None])
    before = cache.read(3, 43).float()
    cache.copy(3, 50, 40)
    torch.testing.assert_close(cache.read(50, 90).float(), before, atol=1e-5, rtol=0)
    kept = np.sort(np.random.default_rng(0).random((1, 3, 40)).argsort()[:, :, :25])
    cache.gather(3, 3 + kept)
    for head in range(3):
        assert torch.equal(cache.read(3, 28)[:, :, :, head].float(), before[kept[0, head], :, :, head])


@pytest.mark.parametrize("strategy", [*STRATEGIES, "keydiff"])
def test_every_strategy_and_back_end_rounds_alike_and_stays_near_transformers(tiny, strategy):
    ids = random_ids(150)
    exact = oracle_logprobs(tiny, ids)[-21:]
    native, plain = (
        run_through(kvchat.load(tiny, strategy=strategy, backend=backend, kv_dtype="q4").strategy, ids, steps=20)
        for backend in BACKENDS
    )

    def kl(p, q):
        return (p.exp() * (p - q)).sum(-1).mean()

    assert kl(exact, native) < 0.03  # heads of 8 dims round badly
    assert kl(plain, native) < 0.15 * kl(exact, plain)  # the kernels also round queries and weights
