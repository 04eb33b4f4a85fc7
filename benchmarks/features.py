"""Batches, speculation, start-up, memory and contention. Each figure is a median of alternating pairs."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import kvchat
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import synthetic
from kvchat.system.machine import usable_cores

from .peers import gguf_file
from .running import KVCHAT, PASSAGE, header, ratio, row, run, smol
from .scheduling import batch_lookup, stall, streams


def decode_rate(engine: kvchat.Engine, prompt: str, tokens: int) -> float:
    reply = engine.complete(prompt, kvchat.Options(temperature=0, max_tokens=tokens))
    return (len(reply.token_ids) - 1) / reply.timings.decode_s


def batch() -> None:
    engine = kvchat.load(smol("360M"), quantize="q8", max_batch=1)

    def total_rate(size: int) -> Callable[[], float]:
        contender = Contender.beside(engine.strategy, "paged", size)
        workload = synthetic(30000, 1, 64, 511, size)
        return lambda: 64 * size / contender.run(workload)[1]

    ratio("Total decode rate of 8 sequences against 1, q8, depth 512", total_rate(8), total_rate(1), pairs=5)


def lookup() -> None:
    plain, drafting = (kvchat.load(smol("360M"), draft=draft, max_batch=1) for draft in ("none", "lookup"))
    prompts = {
        "repeating a 300-token passage with an edit": f"{PASSAGE}\n\nRepeat the text above word for word, "
        "but change Karn Point to Gull Point.",
        "open-ended text": "Write a story about a robot who learns to paint.",
    }
    for what, text in prompts.items():
        ratio(
            f"`--draft lookup`, {what}",
            partial(decode_rate, drafting, text, 300),
            partial(decode_rate, plain, text, 300),
        )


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
    engine = kvchat.load(smol("360M"), quantize=quantize, max_batch=1)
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


def seconds(*command: object) -> float:
    return run(list(command)).seconds


def llama_cpp_starts() -> dict[str, tuple[object, ...]]:
    """Its files have no tokenizer, so it is spared the loading of one."""
    if not find_spec("llama_cpp"):
        return {}
    program = (
        "import sys, llama_cpp\n"
        "model = llama_cpp.Llama(sys.argv[1], n_ctx=8192, n_threads=int(sys.argv[2]), verbose=False)\n"
        "print(next(model.generate([19556])))"
    )
    commands: dict[str, tuple[object, ...]] = {}
    for format in ("f16", "Q4_0"):
        path = gguf_file(smol("360M"), format)
        commands[f"One token from llama-cpp-python, {format}"] = (sys.executable, "-c", program, path, usable_cores())
    return commands


def start_up() -> None:
    """From process start to exit. Each round runs every command once."""
    one_token = (*KVCHAT, "complete", "Hello", "-n", 1)
    commands: dict[str, tuple[object, ...]] = {
        '`python -c "import torch"`': (sys.executable, "-c", "import torch"),
        "`kvchat --help`": (*KVCHAT, "--help"),
    }
    for quantize in ("none", "q4"):
        commands[f"One token, `--raw -q {quantize}`"] = (*one_token, "--raw", "-q", quantize)
        commands[f"One token with the chat template, `-q {quantize}`"] = (*one_token, "-q", quantize)
    commands |= llama_cpp_starts()
    for command in commands.values():
        seconds(*command)  # fills the caches
    rounds = [[seconds(*command) for command in commands.values()] for _ in range(15)]
    for index, what in enumerate(commands):
        taken = statistics.median(each[index] for each in rounds)
        share = statistics.median(each[index] / each[0] for each in rounds)
        row(what, f"{taken:.2f} s, {share:.2f} of `import torch`" if index else f"{taken:.2f} s")


def memory() -> None:
    result = run([*KVCHAT, "complete", "--raw", PASSAGE * 4, "-n", 64, "--json"])
    tokens = len(result.objects[0]["prompt_ids"] + result.objects[0]["token_ids"])
    weights = 723.6e6
    cache = tokens * 40960
    row(
        f"Peak memory, {tokens} tokens",
        f"{result.peak_bytes / 1e6:.0f} MB: weights + cache + {(result.peak_bytes - weights - cache) / 1e6:.0f} MB",
    )


def contention() -> None:
    engine = kvchat.load(smol("360M"), quantize="q8", max_batch=1)

    def disturbed() -> float:
        loops = [subprocess.Popen([sys.executable, "-c", "for _ in range(2 * 10**9): pass"]) for _ in range(busy)]
        try:
            return decode_rate(engine, "Write a long story.", 128)
        finally:
            for loop in loops:
                loop.kill()
                loop.wait()

    for busy, noun in ((1, "process"), (2, "processes")):
        ratio(
            f"Decode beside {busy} busy {noun}, q8",
            disturbed,
            lambda: decode_rate(engine, "Write a long story.", 128),
        )


# Memory goes first: a child's peak starts from its parent's size.
MEASURES = (memory, start_up, batch, streams, stall, lookup, batch_lookup, draft_model, sampling, contention)


def table(names: list[str]) -> None:
    header("What", "Result")
    for measure in MEASURES:
        if not names or measure.__name__ in names:
            measure()
