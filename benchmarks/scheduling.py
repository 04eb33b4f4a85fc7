"""What the scheduler gives to replies that run together."""

import statistics
import time
from functools import partial
from itertools import pairwise

import kvchat
from kvchat.diagnostics.workloads import synthetic

from .running import PASSAGE, STORIES, ratio, row, smol

GREEDY = kvchat.Options(temperature=0, max_tokens=64, ignore_eos=True)


def _total_rate(engine: kvchat.Engine, together: bool) -> float:
    """From the first call to the last token, prefill included. Only the template's opening is found cached."""
    engine.strategy.forget()
    engine.complete("Hello", kvchat.Options(max_tokens=1))
    prompts = STORIES[:4]
    started = time.perf_counter()
    if together:
        streams = [engine.stream(prompt, GREEDY) for prompt in prompts]
        replies = [stream.finish() for stream in streams]
    else:
        replies = [engine.complete(prompt, GREEDY) for prompt in prompts]
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - started)


def streams() -> None:
    for quantize in ("none", "q8", "q4"):
        engine = kvchat.load(smol("360M"), quantize=quantize, max_batch=4, draft="none")
        what = f"Four streams at once against one after another, `-q {quantize}`"
        ratio(what, partial(_total_rate, engine, True), partial(_total_rate, engine, False))


def stall() -> None:
    engine = kvchat.load(smol("360M"), max_batch=2, draft="none")
    running = engine.stream("Write a long story.", kvchat.Options(temperature=0, ignore_eos=True))
    next(running)
    words = engine.encode(PASSAGE * 20, raw=True)
    arriving = engine.stream(engine.decode(words[:4000]), kvchat.Options(max_tokens=1), raw=True)
    times = [time.perf_counter()]
    while arriving.progress[0] < arriving.progress[1]:
        next(running)
        times.append(time.perf_counter())
    running.close()
    longest = max(later - earlier for earlier, later in pairwise(times))

    # The last whole chunk attends to the most, and so is the slowest.
    cache = engine.strategy
    chunk = cache.max_pass_tokens
    start = (4000 // chunk - 1) * chunk
    sequence = cache.open()
    cache.prefill([sequence], [arriving.prompt_ids[:start]])
    seconds = []
    for tokens in synthetic(cache.model.config.vocab_size, chunk, 1, batch=3).prompts:
        cache.truncate(sequence, start)
        started = time.perf_counter()
        cache.prefill([sequence], [tokens])
        seconds.append(time.perf_counter() - started)
    row(
        f"Longest wait between two tokens while a prompt of {arriving.progress[1]:,} arrives",
        f"{longest:.2f} s; its slowest chunk alone takes {statistics.median(seconds):.2f} s, "
        f"and all of it {times[-1] - times[0]:.1f} s",
    )
