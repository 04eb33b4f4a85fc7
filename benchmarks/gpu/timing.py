"""The ways in which the tables time something."""

import functools
import random
import statistics
import string
import time
from collections.abc import Callable
from unittest import mock

import torch

from kvchat import Options
from kvchat.api.engine import Engine
from kvchat.backends.cuda.graphs import Graphs
from kvchat.cache.strategy import Strategy

from .models import DEVICE, ON_GPU

PROMPT, STEPS, REPEATS = (512, 128, 3) if ON_GPU else (4, 2, 1)
WARM_UPS = 1 if ON_GPU else 0


def seconds(work: Callable[[], object]) -> float:
    """The median of a few runs, after one that compiles and captures."""
    times = []
    for _ in range(WARM_UPS + REPEATS):
        started = time.perf_counter()
        work()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[WARM_UPS:])


@functools.cache
def bandwidth() -> float:
    """Bytes a second, in summing 2 GB."""
    block = torch.ones(1 << (29 if ON_GPU else 20), device=DEVICE)
    return 20 * block.nbytes / seconds(lambda: [block.sum() for _ in range(20)])


def new_prompt() -> str:
    """No prefix cache has seen it."""
    return "".join(random.choices(string.ascii_letters, k=PROMPT))


def rates(generate: Callable[[int], object], batch: int) -> tuple[float, float]:
    """Prefill and decode, in tokens a second, from the time for replies of one token and of STEPS more."""
    whole = seconds(lambda: generate(1 + STEPS))
    prefill = seconds(lambda: generate(1))
    return batch * PROMPT / prefill, batch * STEPS / (whole - prefill)


def engine_rates(engine: Engine, batch: int) -> tuple[float, float]:
    def generate(tokens: int) -> None:
        options = Options(max_tokens=tokens, ignore_eos=True)
        streams = [engine.stream(new_prompt(), options, raw=True) for _ in range(batch)]
        for stream in streams:
            for _ in stream:  # piece by piece, as a chat reads it
                pass
            assert len(stream.completion.token_ids) == tokens

    return rates(generate, batch)


def replay_seconds(strategy: Strategy, batch: int, depth: int) -> float:
    """Of one step's graph, with nothing around it."""
    sequences = [strategy.open() for _ in range(batch)]
    strategy.prefill(sequences, [random.choices(range(256), k=depth) for _ in sequences])
    with mock.patch.object(Graphs, "run", autospec=True, side_effect=Graphs.run) as run:
        strategy.step(sequences, [[1]] * batch)
    if not run.called:
        raise RuntimeError("the step did not run as a graph")
    return seconds(lambda: [Graphs.run(*run.call_args.args) for _ in range(STEPS)]) / STEPS
