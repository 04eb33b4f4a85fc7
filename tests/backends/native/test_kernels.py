"""The kernels against torch, in any shape, and what the bindings refuse."""

import itertools
import os
import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import kvchat
from kvchat.backends.base import cache_groups
from kvchat.backends.native import _core, variants
from kvchat.backends.native.backend import NativeBackend
from kvchat.backends.reference import TorchBackend
from kvchat.backends.torch_cache import DTYPES
from kvchat.cache.registry import parse_strategy
from kvchat.core.formats import Q8
from kvchat.core.plan import GroupPlan, MaskView, PagedView, Plan, RaggedView
from kvchat.core.quantized import pack
from kvchat.diagnostics.recompute import recompute
from kvchat.diagnostics.tiny import tiny_model
from kvchat.models.quantization.encode import quantize
from tests.plans import group_of, plan_of
from tests.support import random_ids, run_through, slow

NATIVE = [NativeBackend(3, name) for name in variants.usable()]
each_variant = pytest.mark.parametrize("backend", NATIVE, ids=variants.usable())


def run_on(backend, x, body, kv_dtype="f32"):
    """Feeds the rows of x to body(ops, x). The cache only decides the arithmetic."""
    table = backend.pack_matrix([x], None)
    rows = list(range(len(x) if torch.is_tensor(x) else x.outputs))
    run = backend.capture(lambda ops: body(ops, ops.embed(table)), [backend.allocate(group_of(1, 1, 2, kv_dtype), 1)])
    return torch.as_tensor(run(plan_of(rows, [-1] * len(rows))))


@each_variant
@given(
    rows=st.integers(1, 20) | st.just(131),
    outputs=st.integers(1, 70),
    inputs=st.integers(1, 70) | st.just(1031),
    dtype=st.sampled_from(list(DTYPES.values())),
    kind=st.sampled_from(["plain", "residual", "gated"]),
)
def test_products_match_torch(backend, rows, outputs, inputs, dtype, kind):
    torch.manual_seed(0)
    outputs = inputs if kind == "residual" else outputs
    x, parts = torch.randn(rows, inputs), [torch.randn(outputs, inputs).to(dtype) for _ in range(1 + (kind == "gated"))]
    bias = torch.randn(outputs * len(parts))
    matrix, expected = backend.pack_matrix(parts, bias), F.linear(x, torch.cat(parts).float(), bias)
    if kind == "gated":
        actual = run_on(backend, x, lambda ops, x: ops.gated_linear(x, matrix))
        expected = F.silu(expected[:, :outputs]) * expected[:, outputs:]
    else:
        actual = run_on(backend, x, lambda ops, x: ops.linear(x, matrix, x if kind == "residual" else None))
        expected += x if kind == "residual" else 0
    torch.testing.assert_close(actual, expected, atol=1e-5 * inputs, rtol=1e-4)


@each_variant
@given(
    rows=st.sampled_from([24, 29, 271]),
    outputs=st.integers(1, 70),
    inputs=st.integers(1, 300),
    dtype=st.sampled_from(list(DTYPES.values())),
)
def test_many_rows_in_16_bits_err_as_little_as_float16_and_an_f32_cache_keeps_float32(
    backend, rows, outputs, inputs, dtype
):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs) * torch.logspace(-6, 6, rows)[:, None], torch.randn(outputs, inputs).to(dtype)
    matrix, expected = backend.pack_matrix([weight], None), x.double() @ weight.double().T
    sizes = x.norm(dim=1, keepdim=True) * weight.float().norm(dim=1)
    for kv_dtype, tolerance in (("f16", 1e-4), ("f32", 1e-6)):
        actual = run_on(backend, x, lambda ops, x: ops.linear(x, matrix), kv_dtype)
        assert ((actual - expected).abs() / sizes).max() < tolerance


@each_variant
@pytest.mark.parametrize("dtype", DTYPES.values())
def test_packing_keeps_every_value(backend, dtype):
    every_pattern = torch.arange(-(2**15), 2**15).to(torch.int16).view(256, 256)
    values = torch.randn(256, 256) if dtype == torch.float32 else every_pattern.view(dtype)
    torch.testing.assert_close(
        run_on(backend, values, lambda ops, x: x), values.float(), atol=0, rtol=0, equal_nan=True
    )


@each_variant
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cache_rounds_as_torch_does(backend, dtype):
    qkv = torch.randn(40, 3 * 18) * 10 ** torch.linspace(-9, 5.5, 40)[:, None]
    table, cache = backend.pack_matrix([qkv], None), backend.allocate(group_of(1, 1, 18, dtype), 50)
    rows = list(range(40))
    run = backend.capture(lambda ops: ops.rotate_and_store(ops.embed(table), None, 0, (), 0), [cache])
    run(plan_of(rows, [row + 7 for row in rows]))
    assert cache.read(7, 47).flatten(1).equal(qkv[:, 18:].to(DTYPES[dtype]))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(1, 1, 2), (7, 1, 34), slow(4, 4, 64), slow(50, 1, 16), slow(8, 2, 128)]
)
def test_attention_in_any_shape_and_split_along_the_keys(heads, kv_heads, head_dim):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    ids = random_ids(700, vocab=60)
    expected = recompute(tiny_model(TorchBackend(torch.device("cpu"), 2), **shape), ids, 3).log_softmax(-1)
    for backend, name in itertools.product(NATIVE, ("paged", "static-masked")):
        strategy = parse_strategy(name).attach(tiny_model(backend, **shape), 1500, 1, "f32")
        torch.testing.assert_close(run_through(strategy, ids, 2), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(("heads", "head_dim"), [(3, 32), slow(2, 34), slow(1, 160)])
@pytest.mark.parametrize("kv_dtype", ["f16", "q8", "q4"])
def test_attention_in_integers_is_near_float64_on_what_the_cache_holds(kv_dtype, heads, head_dim):
    """A quantised matrix in the pass allows 8 bits for distant keys. The keys have a large mean, as real ones do."""
    torch.manual_seed(0)
    length, queries = 700, 70
    content, q = torch.randn(length, 1, 2, 1, head_dim), torch.randn(queries, heads * head_dim)
    content[:, :, 0] += 4 * torch.randn(head_dim)
    view = PagedView(length, np.zeros((1, 1), np.int32), np.array([length], np.int32), [queries])
    rows = list(range(queries))
    plan = Plan(rows, rows, [0], rows, [GroupPlan([-1] * queries, {None: view})])
    hidden = torch.arange(length) > torch.arange(length - queries, length)[:, None, None]

    for backend, is_quantised in itertools.product(NATIVE, (False, True)):
        cache, table = backend.allocate(group_of(1, 1, head_dim, kv_dtype), length), backend.pack_matrix([q], None)
        cache.write(0, content)
        matrix = backend.pack_matrix([pack(quantize(q, Q8)) if is_quantised else q], None)

        def forward(ops, table=table, matrix=matrix):
            x = ops.embed(table)
            ops.linear(x, matrix)
            return ops.attend(x, 0)

        actual = torch.as_tensor(backend.capture(forward, [cache])(plan))
        keys, values = cache.read(0, length).double()[:, 0, :, 0].unbind(1)
        scores = q.double().view(queries, heads, head_dim) @ keys.T / head_dim**0.5
        expected = (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ values).flatten(1)
        tolerance = 0.08 if kv_dtype == "q4" else 0.03 if kv_dtype == "f16" and is_quantised else 1e-3
        assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("weights", "kv_dtype"), [("none", "f16"), ("q4", "f16"), ("q8", "q8"), ("none", "q4")])
def test_a_step_of_several_tokens_gives_the_very_logits_of_single_steps(tiny, weights, kv_dtype):
    """So guesses change no reply. The steps cross the place where the keys are first cut in two."""
    cache = kvchat.load(tiny, backend="native", quantize=weights, kv_dtype=kv_dtype, context=512, threads=2).strategy
    ids, sequence = random_ids(262), cache.open()
    cache.prefill([sequence], [ids[:250]])
    together = cache.step([sequence], [ids[250:]])[0]
    cache.truncate(sequence, 250)
    assert together.equal(torch.cat([cache.step([sequence], [[token]])[0] for token in ids[250:]]))


@given(source=st.integers(0, 300), target=st.integers(0, 300), count=st.integers(0, 300), aligned=st.booleans())
def test_cache_copies_and_clears_like_an_array(source, target, count, aligned):
    source, target = (source // 16 * 16, target // 16 * 16) if aligned else (source, target)
    cache, expected = NATIVE[0].allocate(group_of(2, 2, 6, "f32"), 600), torch.randn(600, 2, 2, 2, 6)
    cache.write(0, expected)
    cache.copy(source, target, count)
    expected[target : target + count] = expected[source : source + count].clone()
    cache.clear(source, source + count // 2)
    expected[source : source + count // 2] = 0
    assert cache.read(0, 600).equal(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [67]}, "token id"),
        ({"tokens": [-1]}, "token id"),
        ({"slots": [16]}, "outside the cache"),
        ({"slots": [-2]}, "outside the cache"),
        ({"outputs": [1]}, "output row"),
        ({"view": MaskView([1], [1], torch.ones(1, 16, dtype=torch.bool))}, "outside the cache"),
        ({"view": MaskView([-1], [1], torch.ones(1, 16, dtype=torch.bool))}, "outside the cache"),
        ({"view": MaskView([0], [2], torch.ones(2, 16, dtype=torch.bool))}, "more queries"),
        ({"tokens": [1, 1], "positions": [0, 1], "slots": [0, 1]}, "leaves out"),
    ],
)
def test_a_bad_plan_is_refused_before_any_pointer_is_used(change, message):
    model = tiny_model(NATIVE[0])
    (group,) = cache_groups(model.config, model.backend, "f32")
    cache = model.allocate(group, 16)
    plan = {"tokens": [1], "positions": [0], "slots": [0], "starts": [0], "outputs": [0]} | change
    view = plan.pop("view", MaskView([0], [1], torch.ones(1, 16, dtype=torch.bool)))
    groups = [GroupPlan(plan.pop("slots"), dict.fromkeys(group.windows, view))]
    with pytest.raises(ValueError, match=message):
        model.capture([cache])(Plan(**plan, groups=groups))
    assert not cache.read(0, 16).any()


@pytest.mark.parametrize(
    ("page", "length", "heads", "message"),
    [(1, 1, 2, "outside the cache"), (-1, 1, 2, "outside the cache"), (0, 17, 2, "its pages"), (0, 1, 1, "the heads")],
)
def test_a_bad_table_of_a_pool_is_refused(page, length, heads, message):
    model = tiny_model(NATIVE[0])
    (group,) = cache_groups(model.config, model.backend, "f32")
    pool = model.allocate(replace(group, is_pool=True), 16)
    view = RaggedView(
        16, np.full((2, heads, 1, 1), page, np.int32), np.full((2, heads, 1), length, np.int32), [1], None
    )
    with pytest.raises(ValueError, match=message):
        model.capture([pool])(Plan([1], [0], [0], [0], [GroupPlan([0] * 4, dict.fromkeys(group.windows, view))]))


def test_bad_shapes_are_refused_while_recording():
    backend = NATIVE[0]
    with pytest.raises(ValueError, match="does not fit its input"):
        run_on(
            backend,
            torch.ones(1, 4),
            lambda ops, x: ops.linear(x, backend.pack_matrix([torch.ones(4, 5)], None)),
        )
    with pytest.raises(ValueError, match="do not fit their shape"):
        _core.Matrix(_core.Format.f32, 16, 2, np.zeros((1, 64), np.uint8))
    with pytest.raises(ValueError, match="does not fit its shape"):
        _core.Cache(np.zeros((1, 64), np.uint8), _core.Format.f32, 1, 1, 16)


def test_a_replay_releases_the_gil_and_stops_at_ctrl_c():
    """Left alone this one call would run for minutes, and the timer needs the GIL to end it."""
    backend = NATIVE[0]
    matrix, cache = backend.pack_matrix([torch.eye(1024)], None), backend.allocate(group_of(1, 1, 2, "f32"), 1)

    def endless(ops):
        x = ops.embed(matrix)
        for _ in range(3000):
            x = ops.linear(x, matrix)
        return ops.rotate_and_store(ops.linear(x, backend.pack_matrix([torch.ones(6, 1024)], None)), None, 0, (), 0)

    run, rows = backend.capture(endless, [cache]), [0] * 4096
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run(plan_of(rows, rows))
    assert not cache.read(0, 1).any()  # the last operation never ran


def test_an_idle_pool_sleeps():
    recompute(tiny_model(NATIVE[0]), [1] * 100, 1)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1  # one spinning thread would add 0.3
