"""Every strategy works when its layers are in several groups."""

import gc
import weakref
from dataclasses import dataclass

import pytest

import kvchat
from kvchat.cache.registry import strategy_class
from kvchat.plugin import CacheGroup
from kvchat.testing import CHECKS, FORGETTING_CHECKS
from kvchat_strategies.keydiff import KeyDiff
from tests.support import exhaustive, random_ids


def by_layer(base):
    @dataclass(eq=False)
    class ByLayer(base):
        def split(self, group):
            return [CacheGroup({number: spec}, group.dtype) for number, spec in reversed(group.layers.items())]

    return ByLayer


@pytest.mark.parametrize("name", ["static-masked", "snapkv", exhaustive("block-mask-sliced"), exhaustive("streaming")])
@pytest.mark.slow
def test_conformance(name):
    """paged splits the checks' model by itself."""
    strategy = by_layer(strategy_class(name))()
    for check in FORGETTING_CHECKS if strategy.evicts else CHECKS:
        check(strategy, "native")


def test_groups_evict_and_are_saved_as_one_group_is(tiny, tmp_path):
    options, ids = kvchat.Options(temperature=0, max_tokens=30, ignore_eos=True), random_ids(90)
    expected = kvchat.load(tiny, strategy=KeyDiff(budget=32), kv_dtype="f32").complete([*ids, 5], options)
    first, second = (kvchat.load(tiny, strategy=by_layer(KeyDiff)(budget=32), kv_dtype="f32") for _ in range(2))
    first.save_cache(tmp_path / "kv", ids)
    second.load_cache(tmp_path / "kv")
    reply = second.complete([*ids, 5], options)
    assert reply.cached_tokens == 90 and reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_score_that_fails_in_the_second_group_leaves_no_half_evicted_sequence(tiny):
    class Fails(by_layer(KeyDiff)):
        def score(self, held):
            return 1 / held.layer * held.indices

    strategy = kvchat.load(tiny, strategy=Fails(budget=32)).strategy
    with pytest.raises(kvchat.ModelError, match="ZeroDivisionError"):
        strategy.prefill([sequence := strategy.open()], [random_ids(40)])
    assert (len(sequence), sequence.forgotten, strategy.usage().used) == (0, 0, 0)


def test_all_caches_go_with_the_strategy_and_do_not_wait_for_the_collector(engine):
    strategy = by_layer(KeyDiff)().attach(engine.strategy.model, 64)
    caches = [weakref.ref(group.cache) for group in strategy.cache_manager.placements]
    gc.disable()
    try:
        del strategy
        assert [each() for each in caches] == [None, None]
    finally:
        gc.enable()
