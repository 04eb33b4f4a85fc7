"""The checks for every strategy. Each runs a tiny model, and compares its logits with recomputation."""

from collections.abc import Callable

from kvchat.cache import snapshot
from kvchat.core.errors import CacheFullError

from .bench import Bench, Check, interrupting, raises, registering
from .tiny import POISON

CHECKS: list[Check] = []
_check = registering(CHECKS, Bench)


@_check
def capacity_changes_no_logit(bench: Bench) -> None:
    for context in (64, 4096):
        bench.attach(context, max_batch=1)
        bench.step([bench.start(bench.tokens(48))])


@_check
def prefill_appends(bench: Bench) -> None:
    bench.attach()
    bench.prefill([bench.start(bench.tokens(5))], [bench.tokens(2)])


@_check
def block_and_chunk_boundaries_do_not_show(bench: Bench) -> None:
    strategy = bench.attach(context=300, max_batch=1)
    sequence = bench.start(bench.tokens(126))
    for _ in range(4):
        bench.step([sequence])
    strategy.truncate(sequence, 125)
    bench.step([sequence], 7)
    strategy.truncate(sequence, 3)
    bench.prefill([sequence], [bench.tokens(290)])


@_check
def rows_of_a_ragged_batch_are_independent(bench: Bench) -> None:
    strategy = bench.attach()
    first, second, third = (strategy.open() for _ in range(3))
    bench.prefill([first, second, third], [bench.tokens(2), bench.tokens(9), bench.tokens(33)])
    for batch in ([first, second, third], [third, first], [second], [first, second]):
        bench.step(batch)
    bench.step([second, third], 3)


@_check
def a_repeated_prompt_gets_the_same_answer(bench: Bench) -> None:
    strategy = bench.attach()
    prompt = bench.tokens(32)
    first = bench.start(prompt)
    bench.step([bench.start(prompt)])
    strategy.close(first)
    bench.step([bench.start(prompt[:16]), bench.start([*prompt[:20], *bench.tokens(20)])])


@_check
def texts_with_different_salts_share_nothing(bench: Bench) -> None:
    prompt = bench.tokens(40)
    for salts in ((None, "a", "b"), ("a", None)):
        strategy = bench.attach()
        for salt in salts:
            sequence = strategy.open()
            sequence.salt = salt
            bench.prefill([sequence], [prompt])
            assert salt is salts[0] or sequence.computed == len(prompt), "adopt() gave tokens of another salt"


@_check
def forks_do_not_disturb_each_other(bench: Bench) -> None:
    strategy = bench.attach()
    parent = bench.start(bench.tokens(37))
    child = strategy.fork(parent)
    other = strategy.fork(parent)
    strategy.truncate(child, 21)
    bench.prefill([child], [bench.tokens(20)])
    bench.step([parent, other, child])
    strategy.close(parent)
    bench.step([other, child])


@_check
def nan_does_not_outlive_its_tokens(bench: Bench) -> None:
    strategy = bench.attach(max_batch=1)
    clean = bench.tokens(40)
    spoilt = strategy.open()
    assert strategy.prefill([spoilt], [[*clean[:20], POISON, *clean[20:]]]).isnan().all()
    strategy.close(spoilt)
    sequence = bench.start(clean[:19])
    strategy.step([sequence], [[POISON] * 3])
    strategy.truncate(sequence, 19)
    bench.step([sequence])


@_check
def a_full_cache_raises_before_anything_changes(bench: Bench) -> None:
    strategy = bench.attach(context=40, max_batch=2)
    short = bench.start(bench.tokens(5))
    long = bench.start(bench.tokens(39))
    before = strategy.usage()
    attempts: list[Callable[[], object]] = [strategy.open, lambda: strategy.fork(short)]
    if not strategy.is_endless:
        attempts.append(lambda: strategy.step([short, long], [[1, 2], [3, 4]]))
    for attempt in attempts:
        with raises(CacheFullError):
            attempt()
    assert (strategy.usage(), len(short), len(long)) == (before, 5, 39)
    bench.step([short, long])


@_check
def an_interrupted_pass_leaves_a_valid_cache(bench: Bench) -> None:
    strategy = bench.attach()
    sequence = bench.start(bench.tokens(14))
    before = strategy.usage()
    with interrupting(strategy):
        strategy.prefill([sequence], [[POISON] * 30])
    assert (strategy.usage(), len(sequence)) == (before, 14)
    bench.step([sequence])


@_check
def a_saved_sequence_goes_on_in_a_new_cache(bench: Bench) -> None:
    saved = snapshot.take(bench.attach(context=300).cache_manager.placements, bench.start(bench.tokens(270)))
    strategy = bench.attach(context=290)
    other = bench.start(bench.tokens(5))
    restored = strategy.open()
    strategy.cache_manager.restore(restored, saved)
    bench.step([restored, other])
    strategy.truncate(restored, 100)
    bench.prefill([restored], [bench.tokens(9)])


@_check
def usage_adds_up(bench: Bench) -> None:
    strategy = bench.attach()
    sequences = [bench.start(bench.tokens(count)) for count in (3, 30)]
    slot = strategy.cache_manager.slot_bytes
    usage = strategy.usage()
    assert usage.reserved >= usage.used == 33 * slot and usage.read > 0
    for sequence in sequences:
        strategy.close(sequence)
    assert strategy.usage().used == strategy.usage().reserved == 0


@_check
def random_programs_agree_with_recomputation(bench: Bench) -> None:
    bench.attach(context=90)
    bench.run_random_program(longest=90, actions=120)
