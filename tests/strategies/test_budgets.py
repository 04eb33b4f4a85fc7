"""Heads of different lengths: who keeps what, and the pool that holds them."""

import random
import runpy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import kvchat
from kvchat.cache.ragged import RaggedCache, ranges
from kvchat.cache.registry import parse_strategy
from kvchat.plugin import ForgettingStrategy, RowFormat, SelectiveView
from kvchat.testing import ATTENTION_CHECKS, FORGETTING_CHECKS
from kvchat_strategies.paged import Paged
from tests.support import BACKENDS, METHODS, exhaustive, oracle, oracle_logprobs, random_ids

IDS = random_ids(90)


def example(name):
    return parse_strategy(f"{METHODS}/{name}")


def held_after(strategy, engine, tokens):
    attached = strategy.attach(engine.strategy.model, 64, kv_dtype="f32")
    sequence = attached.open()
    attached.prefill([sequence], [tokens])
    return attached.survivors(sequence)


@dataclass(eq=False)
class FirstValue(ForgettingStrategy):
    def score(self, held):
        return held.values[:, :, 0] + held.layer


def test_shared_heads_keep_the_best_rows_of_the_whole_model(engine, tiny):
    cached = oracle(str(tiny))(torch.tensor([IDS[:32]]), use_cache=True).past_key_values
    scores = torch.cat([own.values[0, :, :, 0] + layer for layer, own in enumerate(cached.layers)])
    scores[:, :4] = scores[:, -2:] = torch.inf
    _, expected = (scores >= scores.ravel().topk(4 * 20).values[-1]).nonzero(as_tuple=True)
    left = held_after(FirstValue(budget=32, block=12, recent=2, shared=True), engine, IDS[:33])
    assert left.indices.tolist() == expected.tolist() and np.ptp(left.counts) > 3


@pytest.mark.slow
@pytest.mark.parametrize("check", FORGETTING_CHECKS)
@pytest.mark.parametrize(
    ("name", "backend"), [("snapkv", "native"), exhaustive("keydiff", "native"), exhaustive("keydiff", "torch")]
)
def test_shared_heads_conform(name, backend, check):
    check(f"{name}:shared=true,recent=4", backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_pool_is_a_list_of_rows_for_each_head_whatever_is_done_to_it(tiny, backend):
    strategy = kvchat.load(tiny, strategy="streaming:budget=100", backend=backend, kv_dtype="f32", max_batch=3).strategy
    cache: RaggedCache = strategy.cache
    draw = random.Random(0)
    expected = [[[] for _ in range(cache.heads)] for _ in range(3)]
    for stamp in range(300):
        seat, other = draw.sample(range(3), 2)
        own = expected[seat]
        action = draw.choice(["grow", "grow", "shrink", "share", "keep", "pack"])
        if action == "grow":
            before = cache.lengths[seat].copy()
            cache.resize(seat, np.minimum(before + [draw.randrange(30) for _ in own], 100))
            heads, rows = ranges(before, cache.lengths[seat])
            marks = stamp * 1000.0 + np.arange(len(rows))
            cache.put_rows(seat, heads, rows, np.tile(marks[:, None, None], (1, 2, 8)).astype(np.float32))
            for head, mark in zip(heads, marks):
                own[head].append(mark)
        elif action == "keep":
            stays = [[draw.random() < 0.7 for _ in rows] for rows in own]
            own[:] = [[row for row, flag in zip(*both) if flag] for both in zip(own, stays)]
            cache.keep(seat, np.array([flag for flags in stays for flag in flags], dtype=bool))
        elif action == "pack":
            cache.pack()
        else:
            own[:] = [rows[: draw.randint(0, len(rows))] for rows in expected[seat if action == "shrink" else other]]
            lengths = np.array(list(map(len, own)))
            cache.resize(seat, lengths) if action == "shrink" else cache.share(other, seat, lengths)
        for each in range(3):
            found = cache.take_rows(each, *ranges(0, cache.lengths[each]))[:, 1, 7]
            assert found.tolist() == [row for rows in expected[each] for row in rows]
        pages = cache.in_use(dict(enumerate(cache.lengths)))[0] // 16
        assert pages == np.count_nonzero(cache._holders)


@pytest.mark.parametrize("kv_dtype", ["f16", "q8", "q4"])
def test_what_a_freed_page_held_changes_nothing(tiny, kv_dtype):
    results = []
    for stale in (0, np.nan):
        strategy = kvchat.load(tiny, strategy="kvzip:block=40", kv_dtype=kv_dtype, context=128, max_batch=1).strategy
        pool = strategy.cache.storage
        pool.write(0, np.full((pool.slots, 1, 2, 1, 8), stale, dtype=np.float32))
        sequence = strategy.open()
        results.append([strategy.step([sequence], [piece]) for piece in (IDS[:87], IDS[87:88])])
    assert all(map(torch.equal, *results))


# The examples.


@pytest.mark.slow
def test_the_examples_pass_their_own_tests(monkeypatch):
    monkeypatch.syspath_prepend(METHODS)
    names = runpy.run_path(METHODS / "test_methods.py")
    for test in (names["test_one_that_evicts"], names["test_one_that_changes_attention"]):
        strategies, checks = (mark.args[1] for mark in test.pytestmark)
        for strategy in strategies:
            for check in checks:
                if "random" not in check.__name__:
                    test(strategy, check)


def test_h2o_sums_the_attention_of_transformers(engine, tiny):
    attentions = oracle(str(tiny))(torch.tensor([IDS[:32]]), output_attentions=True).attentions
    sums = torch.cat(attentions)[:, :, -8:].sum(2).unflatten(1, (2, 3)).sum(2).flatten(0, 1).detach().numpy()
    first, second = (held_after(example("h2o.py:H2O:budget=32,block=8"), engine, IDS[:count]) for count in (33, 41))
    np.testing.assert_allclose(first.state["attention"], sums[first.places()[0], first.indices], atol=1e-4)
    is_old = second.indices < 32
    assert (second.state["attention"][is_old] > sums[second.places()[0][is_old], second.indices[is_old]]).all()


@pytest.mark.parametrize("shared", ["false", "true"])
def test_pyramidkv_gives_each_layer_its_share(engine, shared):
    left = held_after(example(f"pyramidkv.py:PyramidKV:budget=48,block=8,last=0.5,shared={shared}"), engine, IDS)
    by_layer = left.counts.reshape(2, 2)
    assert by_layer.sum(1).tolist() == [120, 40]
    assert np.ptp(by_layer, axis=1).any() == (shared == "true")


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("quest.py:Quest:pages=6", 0, 1e-4),
        ("quest.py:Quest:pages=1", 0.05, 10),
        ("selective.py:Selective:mass=1", 0, 1e-4),
        ("selective.py:Selective:mass=0.999", 1e-5, 0.02),
        ("four_bits.py:FourBits", 0.01, 0.5),
    ],
)
def test_how_far_each_strays_from_transformers(engine, tiny, name, least, most):
    strategy = example(name).attach(engine.strategy.model, 128, kv_dtype="f32")
    sequence = strategy.open()
    strategy.prefill([sequence], [IDS[:80]])
    logprobs = strategy.step([sequence], [IDS[80:]])[0].log_softmax(-1)
    assert least <= (logprobs - oracle_logprobs(tiny, IDS)[80:]).abs().mean() < most
    assert strategy.usage().used == 90 * 4 * (12 if "four" in name else 64)


class Drifting(RowFormat):
    def size(self, head_dim):
        return 8 * head_dim

    def encode(self, rows):
        return (rows * np.float32(1.1)).reshape(len(rows), -1).view(np.uint8)

    def decode(self, codes, head_dim):
        return codes.view(np.float32).reshape(len(codes), 2, head_dim)


class InDrifting(Paged):
    row_format = Drifting()


def test_usage_counts_the_rows_that_were_chosen(engine):
    strategy = example("quest.py:Quest:pages=1").attach(engine.strategy.model, 128)
    sequence = strategy.open()
    strategy.prefill([sequence], [IDS[:79]])
    strategy.step([sequence], [IDS[79:80]])
    assert strategy.usage().read == 32 * strategy.cache_manager.slot_bytes


@pytest.mark.parametrize(
    ("hook", "fault"), [("decode", lambda rows: rows.swapaxes(0, 1)), ("encode", np.transpose), ("size", float)]
)
def test_a_format_that_returns_the_wrong_shape_is_named(engine, monkeypatch, hook, fault):
    sound = getattr(Drifting, hook)
    monkeypatch.setattr(Drifting, hook, lambda *arguments: fault(sound(*arguments)))
    with pytest.raises(kvchat.ModelError, match=f"failed in {hook}"):
        strategy = InDrifting().attach(engine.strategy.model, 64)
        strategy.prefill([strategy.open()], [IDS[:5]])


def test_the_checks_catch_a_format_that_a_saved_cache_would_change():
    with pytest.raises(AssertionError):
        ATTENTION_CHECKS[-1](InDrifting())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_format_of_one_s_own_serves_heads_of_different_lengths(tiny, backend):
    class Lossless(Drifting):
        def encode(self, rows):
            return rows.reshape(len(rows), -1).view(np.uint8)

    model = kvchat.load(tiny, backend=backend).strategy.model
    plain = parse_strategy("kvzip:block=32")
    encoded = type("Encoded", (type(plain),), {"row_format": Lossless()})(block=32)
    attached = [each.attach(model, 128, kv_dtype="f32") for each in (plain, encoded)]
    torch.testing.assert_close(*(each.step([each.open()], [IDS]) for each in attached), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("choose", "word"),
    [
        (lambda _: 1 / 0, "ZeroDivision"),
        (lambda _: [0, 1], "booleans"),
        (lambda _: np.False_, "no row"),
        (None, "approximate"),
    ],
)
def test_a_fault_in_choose_is_named_and_changes_nothing(engine, choose, word):
    class Faulty(Paged):
        approximate = choose is not None

        def select(self, spans, window):
            return SelectiveView(super().select(spans, window), choose)

    strategy = Faulty().attach(engine.strategy.model, 64)
    sequence = strategy.open()
    with pytest.raises(kvchat.ModelError, match=word):
        strategy.prefill([sequence], [IDS[:2]])
    assert not len(sequence)
