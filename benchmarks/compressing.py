"""What kvzip keeps, saves and costs, beside paged. Prints Markdown. Run nothing else meanwhile.

python -m benchmarks.compressing TEXT_FILE [memory|questions|speed|choosing|long_text|larger_model|selective ...]
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil

import kvchat
from kvchat.cache.sizing import attach_beside
from kvchat.cache.strategy import Strategy
from kvchat.core.attachments import quoted
from kvchat.system.machine import return_freed_memory
from kvchat.text.load_tokenizer import tokenizer_of
from kvchat.text.streaming import decode
from kvchat_weights import open_checkpoint

from . import running
from .running import GRANITE, choose, compare, empty_home, header, ratio, row, smol

METHODS = Path(__file__).parent.parent / "examples/methods"
BRIEF = kvchat.Options(temperature=0, max_tokens=24)


def ids_of(text: Path) -> list[int]:
    return tokenizer_of(open_checkpoint(GRANITE)).encode_raw(text.read_text())


def read(strategy: Strategy, ids: list[int]) -> float:
    """Seconds, with any compression. The sequence stays open."""
    cache = strategy.cache_manager
    started = time.perf_counter()
    sequence = strategy.open()
    cache.prefill([sequence], [ids])
    cache.make_room(sequence)
    return time.perf_counter() - started


def _growth(spec: str, kv_dtype: str, ids: list[int]) -> tuple[float, ...]:
    strategy = kvchat.load(GRANITE, strategy=spec, kv_dtype=kv_dtype, max_batch=1).strategy
    process = psutil.Process()
    return_freed_memory()  # or what loading has freed would hide the growth
    loaded = process.memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    seconds = read(strategy, ids)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return strategy.usage().used, process.memory_info().rss - loaded, peak - loaded, seconds


def memory(text: Path) -> None:
    """Each in a new process. Linux only."""
    header("8,192 tokens", "Used, MB", "Growth of resident memory", "Its peak", "Seconds")
    whole: tuple[float, ...] = ()
    for spec, kv_dtype in [("paged", "f16"), ("kvzip", "f16")] * 2 + [("kvzip", "q4")]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            found = pool.submit(_growth, spec, kv_dtype, ids_of(text)[:8192]).result()
        whole = found if spec == "paged" else whole
        cells = [f"{own / unit:.1f} ({own / other:.3f})" for own, other, unit in zip(found, whole, (1e6, 1e6, 1e6, 1))]
        row(f"`{spec}`, {kv_dtype}", *cells)


def questions(text: Path) -> None:
    """An answer counts if it has the number."""
    from kvchat.diagnostics.recall import plant

    tokenizer = tokenizer_of(open_checkpoint(GRANITE))
    quiz = plant(ids_of(text)[:8192], tokenizer.encode_raw, lambda ids: decode(tokenizer, ids), 64)
    pairs = [
        (decode(tokenizer, question).partition(" As the")[0].strip(), decode(tokenizer, answer).strip())
        for question, answer in quiz.questions
    ]
    header("64 questions about 8,192 tokens", "Right", "Most tokens computed by a later one", "First; later, s")

    def report(what: str, ask: Callable[[str], dict[str, Any]]) -> None:
        replies = []
        for question, number in pairs:
            started = time.perf_counter()
            reply = ask(question)
            computed = len(reply["prompt_ids"]) - reply["cached_tokens"]
            replies.append((number in reply["text"], computed, time.perf_counter() - started))
        rights, counts, seconds = zip(*replies)
        row(what, sum(rights), max(counts[1:]), f"{seconds[0]:.0f}; {statistics.median(seconds[1:]):.1f}")

    def both_ways(spec: str, path: Path) -> None:
        path.write_text(decode(tokenizer, quiz.text))
        flags = ["-f", path, "-m", GRANITE, "-s", spec, "--temp", 0, "-n", BRIEF.max_tokens]
        report(f"`complete -f`, `{spec}`", lambda asked: running.kvchat("complete", asked, *flags).objects[0])
        chat = kvchat.load(GRANITE, strategy=spec, max_batch=1).converse()
        opening = f"{quoted(path.name, path.read_text())}\n\n"
        report(f"A chat, `{spec}`", lambda asked: vars(chat.send(asked if chat.messages else opening + asked, BRIEF)))

    for spec in ("paged", "kvzip"):
        with empty_home():
            both_ways(spec, Path(os.environ["KVCHAT_HOME"], "notes.txt"))


def speed(text: Path) -> None:
    ids = ids_of(text)
    whole = kvchat.load(GRANITE, quantize="q8", max_batch=1).strategy
    compressed = attach_beside(whole, "kvzip", 1)
    header("At depth 16,384, with `-q q8`", "Result")
    reading, both = (read(each, ids[:16384]) for each in (whole, compressed))
    row("Reading and compressing, against reading", f"{both / reading:.2f}x ({both:.0f} s against {reading:.0f})")

    def decoding(strategy: Strategy) -> Callable[[], float]:
        def rate() -> float:
            (sequence,) = strategy.sequences
            strategy.truncate(sequence, 16384)
            started = time.perf_counter()
            for token in ids[16384:][:64]:
                strategy.cache_manager.step([sequence], [[token]])
            return 64 / (time.perf_counter() - started)

        return rate

    ratio("Decoding", decoding(compressed), decoding(whole), pairs=9)


def facts(text: Path, model: str, depth: int, windows: int, *flags: object) -> None:
    """64 facts, over all windows."""
    workload = ["--text", text, "--recall", "--depth", depth, "--windows", windows, "--facts", 64 // windows]
    sizes = ["--prompt-tokens", 1, "-n", 64, "-c", depth + 128, "--repeats", 1]
    header(f"{model}, {windows} x {depth:,}", "Cache", "Used; read, MB", "Facts of 64", "Answer loss", "KL")
    for each in compare("-m", model, *workload, *sizes, *flags):
        megabytes = f"{each['kv_used_bytes'] / 1e6:.1f}; {each['kv_read_bytes_per_token'] / 1e6:.1f}"
        figures = (round(64 * each["recall"]), f"{each['answer_loss']:.2f}", f"{each['kl_from_exact']:.2g}")
        row(f"`{each['strategy']}`", each["kv_dtype"], megabytes, *figures)


def choosing(text: Path) -> None:
    for_both_types = ["-s", "paged", "-s", "kvzip", "--kv-dtype", "f16", "--kv-dtype", "q4"]
    facts(text, GRANITE, 2048, 4, *for_both_types)
    others = ["kvzip:keep=0.125|0.5", "kvzip:shared=false", "streaming:budget=512"]
    others += [f"{name}:budget=512,shared=false|true" for name in ("keydiff", "snapkv")]
    facts(text, GRANITE, 2048, 4, *(part for spec in others for part in ("-s", spec)))


def long_text(text: Path) -> None:
    facts(text, GRANITE, 8192, 2, "-s", "paged", "-s", "kvzip", "--kv-dtype", "f16", "--kv-dtype", "q4")


def larger_model(text: Path) -> None:
    """Its context ends at 8,192."""
    for depth, windows in ((2048, 4), (8064, 1)):
        facts(text, smol("1.7B"), depth, windows, "-q", "q8", "-s", "paged", "-s", "kvzip")


def selective(text: Path) -> None:
    facts(text, GRANITE, 8192, 2, "-s", f"{METHODS}/selective.py:Selective")


MEASURES = (memory, questions, speed, choosing, long_text, larger_model, selective)

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for measure in choose(MEASURES, sys.argv[2:], __doc__):
        measure(Path(sys.argv[1]))
