"""Batches, speculation, start-up, memory and contention. Each figure is a median of alternating pairs."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import kvchat
from kvchat.diagnostics.compare import Contender, synthetic

from .running import KVCHAT, header, row, run, smol

PASSAGE = """\
The old lighthouse at Karn Point was built in 1874, after three ships were lost on the reef in a single winter. \
Its first keeper, Thomas Weir, lived there with his wife and four children, and kept a diary for thirty years. \
He wrote about the weather, the passing ships, and the birds that struck the lantern on foggy nights. Supplies came \
by boat once a month, when the sea allowed it, and the family grew potatoes and cabbages behind a stone wall.

In 1902 the oil lamp was replaced by a vapour burner, and the beam could then be seen from twenty miles away. \
A fog signal followed in 1911. During both wars the light was dimmed, and soldiers watched the channel from the \
gallery. Electricity reached the point in 1956, and with it came a telephone and a proper road from the village.

The last keeper left in 1988, when the station was automated. For ten years the cottages stood empty, until a group \
of neighbours raised the money to repair the roofs and open a small museum. Today visitors can climb the ninety steps, \
read the pages of the diary, and look out over the reef, where the sea still breaks white on the calmest of days. \
The museum is open from April to October, and the tea room sells cakes that are made in the village."""


def paired(first: Callable[[], float], second: Callable[[], float], pairs: int = 3) -> tuple[float, float, float]:
    each = [(a := first(), b := second(), a / b) for _ in range(pairs)]
    return tuple(map(statistics.median, zip(*each)))


def ratio(what: str, first: Callable[[], float], second: Callable[[], float], pairs: int = 3) -> None:
    a, b, quotient = paired(first, second, pairs)
    row(what, f"**{quotient:.2f}x** ({a:.1f} against {b:.1f} tok/s)")


def decode_rate(engine: kvchat.Engine, prompt: str, tokens: int) -> float:
    reply = engine.complete(prompt, kvchat.Options(temperature=0, max_tokens=tokens))
    return (len(reply.token_ids) - 1) / reply.timings.decode_s


def batch() -> None:
    engine = kvchat.load(smol("360M"), quantize="q8", max_batch=1)

    def total_rate(size: int) -> Callable[[], float]:
        contender, workload = Contender(engine._attach("paged", size), size), synthetic(30000, 1, 64, 511, size)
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
            f"`--draft lookup`, {what}", *(lambda e=each, t=text: decode_rate(e, t, 300) for each in (drafting, plain))
        )


def draft_model() -> None:
    plain, drafting = (kvchat.load(smol("1.7B"), draft=draft, max_batch=1) for draft in ("none", smol("135M")))
    prompt = "Write a Python function that merges two sorted lists, with a docstring and a test."
    ratio(
        "135M drafting for 1.7B, greedy, writing code",
        *(lambda e=each: decode_rate(e, prompt, 128) for each in (drafting, plain)),
    )


def sampling() -> None:
    for quantize in ("none", "q8", "q4"):
        sampling_share(quantize)


def sampling_share(quantize: str) -> None:
    engine = kvchat.load(smol("360M"), quantize=quantize, max_batch=1)
    step, stepping = engine.strategy.step, []

    def timed(*arguments: object) -> object:
        started, logits = time.perf_counter(), step(*arguments)
        stepping.append(time.perf_counter() - started)
        return logits

    engine.strategy.step = timed
    reply = engine.complete(PASSAGE, kvchat.Options(seed=0, max_tokens=200, ignore_eos=True))
    extra = reply.timings.decode_s - sum(stepping)
    row(
        f"Sampling and streaming against a step, `-q {quantize}`",
        f"{extra / sum(stepping):.1%} ({1000 * extra / len(stepping):.2f} ms)",
    )


def until_output(*command: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        process.stdout.read(1)
        return time.perf_counter() - started


def start_up() -> None:
    row("`kvchat --help`", f"{statistics.median(until_output(*KVCHAT, '--help') for _ in range(5)):.2f} s")
    for quantize in ("none", "q8", "q4"):
        command = (*KVCHAT, "complete", "Hello", "-n", "1", "-q", quantize)
        until_output(*command)  # fills the caches
        ours, torch, _ = paired(
            lambda c=command: until_output(*c), lambda: until_output(sys.executable, "-c", "import torch"), 5
        )
        row(f"Process start to first token, `-q {quantize}`", f"{ours:.2f} s: `import torch` + {ours - torch:.2f} s")


def memory() -> None:
    result = run([*KVCHAT, "complete", "--raw", PASSAGE * 4, "-n", 64, "--json"])
    tokens = len(result.objects[0]["prompt_ids"] + result.objects[0]["token_ids"])
    weights, cache = 723.6e6, tokens * 40960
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
MEASURES = (memory, start_up, batch, lookup, draft_model, sampling, contention)


def table(names: list[str]) -> None:
    header("What", "Result")
    for measure in MEASURES:
        if not names or measure.__name__ in names:
            measure()
