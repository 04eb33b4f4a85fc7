import psutil
import pytest

import kvchat
from kvchat.backends.choose import choose_backend
from tests.plans import group_of
from tests.support import BACKENDS, random_ids


@pytest.fixture
def paged(tiny):
    return kvchat.load(tiny, context=1024, max_batch=16).strategy


def computed_for(strategy, ids):
    strategy.prefill([sequence := strategy.open()], [ids])
    strategy.close(sequence)
    return sequence.computed


def test_prompts_in_one_batch_share_their_prefix(paged):
    batch = [paged.open() for _ in range(16)]
    paged.prefill(batch, [random_ids(1000) + random_ids(20, seed=row + 1) for row in range(16)])
    assert sum(sequence.computed for sequence in batch) == 1020 + 15 * (1020 - 992)
    assert paged.usage().used == (992 + 16 * 28) * paged.cache_manager.slot_bytes


def test_pages_computed_twice_in_one_pass_are_kept_once(paged):
    paged.prefill([paged.open() for _ in range(3)], [[*random_ids(32), row] for row in range(3)])
    assert paged.reserved_slots() == (2 + 3) * 16


def test_a_fork_copies_one_page_when_it_first_writes(paged):
    paged.prefill([parent := paged.open()], [random_ids(40)])
    child = paged.fork(parent)
    assert paged.reserved_slots() == 48
    paged.step([child], [[5]])
    assert paged.reserved_slots() == 64
    paged.step([parent], [[6]])
    assert paged.reserved_slots() == 64


def test_the_whole_pool_keeps_pages_and_the_least_recently_used_go_first(tiny):
    paged = kvchat.load(tiny, context=512, max_batch=3).strategy
    first, second, third, fourth = (random_ids(481, seed=seed) for seed in range(4))
    assert [computed_for(paged, ids) for ids in (first, second, third, first)] == [481, 481, 481, 1]
    assert [computed_for(paged, ids) for ids in (fourth, first, third)] == [481, 1, 1]
    assert 1 < computed_for(paged, second) < 481  # its end went first
    paged.forget()
    assert computed_for(paged, first) == 481


def test_kept_pages_give_way_when_the_pool_is_full(tiny):
    strategy = kvchat.load(tiny, context=64, max_batch=1).strategy
    assert [computed_for(strategy, random_ids(64, seed=seed)) for seed in (0, 1, 1, 0)] == [64, 64, 16, 64]


@pytest.mark.parametrize(("strategy", "bound"), [("paged", 4 * 128), ("paged:max_kept=160", 160)])
def test_what_is_kept_for_reuse_is_reported_and_bounded(tiny, strategy, bound):
    engine = kvchat.load(tiny, strategy=strategy, context=128, max_batch=16)
    paged, one = engine.strategy, kvchat.Options(max_tokens=1)
    for count in range(1, 20):
        engine.complete(random_ids(100, seed=count), one)
        assert engine.complete(random_ids(100, seed=count), one).cached_tokens == 99
        taken = len(paged.pool.holders) + len(paged.pool.kept)
        assert paged.usage().kept == taken * 16 * paged.cache_manager.slot_bytes
        assert min(count * 96, bound - 16) <= taken * 16 <= bound
    paged.forget()
    assert paged.usage().kept == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_memory_is_committed_only_as_it_is_used(backend):
    backend, process = choose_backend(backend, None, 1), psutil.Process()
    before = process.memory_info().rss
    cache = backend.allocate(group_of(32, 5, 64, "f16"), 50_000)  # 2 GB
    cache.clear(0, 100)
    assert process.memory_info().rss - before < 30e6
