"""The checks for strategies that evict. Texts outgrow the budget, and logits are compared with a replay."""

import numpy as np

from kvchat.cache import snapshot
from kvchat.cache.survivors import Survivors

from .bench import Check, interrupting, registering
from .forgetting_bench import ForgettingBench
from .tiny import POISON

FORGETTING_CHECKS: list[Check] = []
_check = registering(FORGETTING_CHECKS, ForgettingBench)


@_check
def nothing_is_forgotten_while_the_text_fits(bench: ForgettingBench) -> None:
    bench.attach()
    sequence = bench.start(bench.tokens(bench.budget - 1))
    bench.step([sequence])
    assert not sequence.forgotten, "tokens were evicted before the cache was full"
    bench.step([sequence])
    assert sequence.forgotten


@_check
def a_long_text_takes_little_memory(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(5 * bench.budget))
    bench.step([sequence], 9)
    usage = strategy.usage()
    slot = strategy.cache_manager.slot_bytes
    assert usage.used <= min(usage.reserved, (sequence.held + 1) * slot)
    assert strategy.compresses or usage.reserved == bench.budget * slot
    for each in bench.evictions(sequence):
        span = each.next_position - each.positions.min()
        assert span < strategy.model.config.max_context, "positions span more than the model was trained on"
    strategy.close(sequence)
    assert strategy.usage().used == 0


@_check
def the_same_text_keeps_the_same_tokens(bench: ForgettingBench) -> None:
    """So score() may keep no state but held.state, and draw nothing that the text does not seed."""
    text = bench.tokens(2 * bench.budget)
    other = bench.tokens(3 * bench.budget + 5)
    kept: dict[int, list[Survivors]] = {}  # by the text's length
    for order in ([text, other, text], [other, text]):
        bench.attach()
        for tokens in order:
            evictions = bench.evictions(bench.start(tokens))
            for now, before in zip(evictions, kept.setdefault(len(tokens), evictions), strict=True):
                is_same = np.array_equal(now.indices, before.indices) and np.array_equal(
                    now.positions, before.positions
                )
                assert is_same, "the choice depends on other calls"


@_check
def score_is_shown_what_plain_torch_computes(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    sequence = strategy.open()
    for _ in range(3):
        if room := strategy.room(sequence):
            bench.prefill([sequence], [bench.tokens(room)])
        bench.evict_and_check_what_is_shown(sequence)


@_check
def a_system_prompt_stays(bench: ForgettingBench) -> None:
    sequence = bench.attach().open()
    sequence.protected = count = bench.budget // 3
    bench.prefill([sequence], [bench.tokens(4 * bench.budget)])
    assert sequence.forgotten
    for each in bench.evictions(sequence):
        assert np.count_nonzero(each.indices < count) == count * len(each.counts)


@_check
def rows_of_a_batch_evict_on_their_own(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    batch = [strategy.open() for _ in range(3)]
    bench.prefill(batch, [bench.tokens(count) for count in (3, bench.budget - 1, bench.budget + 7)])
    for count in (1, 1, 9):
        bench.step(batch, count)


@_check
def a_truncation_brings_back_what_was_evicted_since(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(2 * bench.budget))
    for length in (2 * bench.budget - 1, bench.budget + 2, bench.budget - 2):
        strategy.truncate(sequence, length)
        assert sequence.earliest_truncation <= length
        bench.step([sequence])
    assert not sequence.forgotten


@_check
def forks_and_saved_copies_forget_on_their_own(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    parent = bench.start(bench.tokens(bench.budget + 3))
    child = strategy.fork(parent)
    saved = snapshot.take(strategy.cache_manager.placements, parent)
    bench.step([parent, child], bench.budget // 2)
    strategy = bench.attach()
    bench.start(bench.tokens(5))
    restored = strategy.open()
    strategy.cache_manager.restore(restored, saved)
    bench.step([restored], bench.budget // 2)


@_check
def an_interrupt_or_a_nan_after_an_eviction_leaves_a_valid_cache(bench: ForgettingBench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(bench.budget))
    with interrupting(strategy):
        strategy.prefill([sequence], [[POISON] * 3])
    assert len(sequence) == bench.budget
    bench.step([sequence])
    strategy.prefill([sequence], [[POISON] * bench.budget])
    strategy.truncate(sequence, bench.budget + 1)
    bench.step([sequence])


@_check
def random_programs_agree_with_a_replay(bench: ForgettingBench) -> None:
    bench.attach()
    bench.run_random_program(longest=3 * bench.budget, actions=60)
