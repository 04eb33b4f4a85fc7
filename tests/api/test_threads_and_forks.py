import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvchat
from kvchat import Options
from tests.support import slow

SEEDED = Options(max_tokens=20, ignore_eos=True, seed=3, temperature=1)


@pytest.mark.parametrize("max_batch", [slow(1), 4])
def test_threads_share_an_engine(tiny, max_batch):
    engine = kvchat.load(tiny, kv_dtype="f32", max_batch=max_batch)
    prompts = [f"<|im_end|> is only text {number}" if number % 2 else f"prompt {number}" for number in range(24)]
    expected = [engine.complete(prompt, SEEDED) for prompt in prompts]
    ways = [
        lambda prompt: engine.complete(prompt, SEEDED),
        lambda prompt: engine.converse().send(prompt, SEEDED),
        lambda prompt: next(engine.complete_many([prompt, "another"], SEEDED)),
    ]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda number: ways[number % 3](prompts[number]), range(24)))
    assert [(each.prompt_ids, each.token_ids) for each in replies] == [
        (each.prompt_ids, each.token_ids) for each in expected
    ]


def test_an_interrupt_at_any_moment_leaves_the_lock_free(engine):
    lock, moments = engine.strategy.model.lock, random.Random(0)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0001, 0.001))
                while True:
                    with lock, lock:
                        pass
            assert not lock.is_held_here
    finally:
        signal.signal(signal.SIGALRM, previous)


FORKING = """
import gc, multiprocessing, sys
import kvchat

options = kvchat.Options(max_tokens=3, temperature=0)
engine = kvchat.load(sys.argv[1], threads=2)
expected = [engine.complete(f"prompt {n}", options).prompt_ids for n in range(20)]
stream = engine.stream("left open", options)
next(stream, None)

def start_worker():
    global engine, stream
    for use in (lambda: engine.complete("hi"), lambda: next(stream), engine.strategy.open):
        try:
            use()
            print("not refused")
        except kvchat.KvchatError as error:
            assert "kvchat.load() in each worker" in str(error)
    del engine, stream
    gc.collect()
    engine = kvchat.load(sys.argv[1], threads=2)

def work(n):
    return engine.complete(f"prompt {n}", options).prompt_ids

with multiprocessing.get_context("fork").Pool(2, start_worker) as pool:
    assert pool.map(work, range(20), chunksize=1) == expected
assert work(0) == expected[0]
print("done")
"""


@pytest.mark.slow
def test_a_forked_worker_is_refused_the_parents_engine_and_can_load_its_own(tiny):
    result = subprocess.run([sys.executable, "-c", FORKING, tiny], capture_output=True, text=True, timeout=120)
    assert result.stdout == "done\n", result.stderr
