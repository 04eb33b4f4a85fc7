"""A first run, batches, a draft model, sampling, contention, and transformers as a peer. Run nothing else meanwhile.

python -m benchmarks.features [first_run|batch|streams|stall|draft_model|sampling|contention|transformers ...]
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import kvchat
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import synthetic

from .paired import Case, figures
from .running import PASSAGE, VOCAB, choose, header, ratio, row, smol
from .scheduling import stall, streams
from .start_up import first_run


def decode_rate(engine: kvchat.Engine, prompt: str, tokens: int) -> float:
    reply = engine.complete(prompt, kvchat.Options(temperature=0, max_tokens=tokens))
    return (len(reply.token_ids) - 1) / reply.timings.decode_s


def batch() -> None:
    engine = kvchat.load(smol("360M"), quantize="q8", max_batch=1, draft="none")

    def total_rate(size: int) -> Callable[[], float]:
        contender = Contender.beside(engine.strategy, "paged", size)
        workload = synthetic(VOCAB, prompt_tokens=1, steps=64, depth=511, batch=size)
        return lambda: 64 * size / contender.run(workload)[1]

    ratio("Total decode rate of 8 sequences against 1, q8, depth 512", total_rate(8), total_rate(1), pairs=5)


def draft_model() -> None:
    plain, drafting = (kvchat.load(smol("1.7B"), draft=draft, max_batch=1) for draft in ("none", smol("135M")))
    prompt = "Write a Python function that merges two sorted lists, with a docstring and a test."
    ratio(
        "135M drafting for 1.7B, greedy, writing code",
        partial(decode_rate, drafting, prompt, 128),
        partial(decode_rate, plain, prompt, 128),
    )


def sampling() -> None:
    for quantize in ("none", "q8", "q4"):
        sampling_share(quantize)


def sampling_share(quantize: str) -> None:
    engine = kvchat.load(smol("360M"), quantize=quantize, max_batch=1, draft="none")
    step = engine.strategy.step
    stepping = []

    def timed(*arguments: Any) -> object:
        started = time.perf_counter()
        logits = step(*arguments)
        stepping.append(time.perf_counter() - started)
        return logits

    with patch.object(engine.strategy, "step", timed):
        reply = engine.complete(PASSAGE, kvchat.Options(seed=0, max_tokens=200, ignore_eos=True))
    extra = reply.timings.decode_s - sum(stepping)
    row(
        f"Sampling and streaming against a step, `-q {quantize}`",
        f"{extra / sum(stepping):.1%} ({1000 * extra / len(stepping):.2f} ms)",
    )


def contention() -> None:
    engine = kvchat.load(smol("360M"), quantize="q8", max_batch=1, draft="none")
    rate = partial(decode_rate, engine, "Write a long story.", 128)

    def rate_beside(busy: int) -> float:
        spin = "for _ in range(2 * 10**9): pass"  # it ends by itself if the benchmark is killed
        loops = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(busy)]
        try:
            return rate()
        finally:
            for loop in loops:
                loop.kill()
                loop.wait()

    for busy, noun in ((1, "process"), (2, "processes")):
        ratio(f"Decode beside {busy} busy {noun}, q8", partial(rate_beside, busy), rate)


def transformers() -> None:
    cells = figures(Case("360M", peers=("transformers",)))
    row("Prefill, exact", "{} against {}: {}".format(*cells[:3]))
    row("Decode, exact", "{} against {}: {}".format(*cells[3:6]))


# The first run goes first: Linux counts this process's size in a child's peak memory.
MEASURES = (first_run, batch, streams, stall, draft_model, sampling, contention, transformers)

if __name__ == "__main__":
    measures = choose(MEASURES, sys.argv[1:], __doc__)
    header("What", "Result")
    for measure in measures:
        measure()
