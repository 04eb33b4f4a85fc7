"""The chat's figures, through a pseudo-terminal. Run nothing else meanwhile.

python -m benchmarks.chat [prompt|resume|markdown|memory|turns ...]
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

import kvchat
from tests.support import write_checkpoint
from tests.terminal import Terminal

from .running import KVCHAT, PASSAGE, choose, empty_home, header, row, smol

MODEL = ["-m", smol("360M")]


def start(*arguments: object) -> Terminal:
    screen = Terminal("chat", "--draft", "none", *arguments, launcher=KVCHAT)
    screen.patience_s = 1800  # a slow processor takes minutes over a long prompt
    return screen


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s (at most {max(seconds):.2f})"


def prompt() -> None:
    def until_typing_shows(*arguments: object) -> float:
        # The shell's own output marks the moment at which kvchat's process starts.
        launcher = ["/bin/sh", "-c", 'echo starting; exec "$@"', "sh", *KVCHAT]
        with Terminal("chat", *MODEL, *arguments, launcher=launcher) as screen:
            screen.wait_for("starting")
            started = time.perf_counter()
            screen.wait_for_prompt()
            screen.type("x")
            screen.wait_until(lambda: screen.current_line == "> x")
            return time.perf_counter() - started

    with start(*MODEL, "-n", 8) as screen:
        screen.enter("Hello")
    for what, arguments in (("a new chat", []), ("`--resume`", ["--resume"])):
        times = [until_typing_shows(*arguments) for _ in range(11)]
        row(f"Process start to the echo of a key, {what}", spread(times))


def resume() -> None:
    text = Path(os.environ["KVCHAT_HOME"], "long.txt")
    text.write_text("\n\n".join([PASSAGE] * 14))

    def first_token(strategy: str, flags: list[str], command: str) -> float:
        with start(*MODEL, *flags, "--no-save", "-s", strategy, "-n", 1, "--json") as screen:
            screen.wait_until(lambda: screen.current_line == ">")  # the model is loaded
            started = time.perf_counter()
            screen.type(f"{command}When did the last keeper leave?\r")
            screen.wait_until(lambda: screen.objects)
            assert screen.objects[0]["cached_tokens"] > 4000
            return time.perf_counter() - started

    for saver, loaders in (("paged", ["static-masked", "block-mask-sliced"]), ("static-masked", ["paged"])):
        with start(*MODEL, "--save", saver, "-s", saver, "-n", 16, "--json") as screen:
            screen.enter(f"/file {text}")
            screen.enter("Who was the first keeper?")
            cold = screen.objects[0]
            screen.leave()
        row(f"{len(cold['prompt_ids']):,} tokens computed by `{saver}`", f"{cold['timings']['prefill_s']:.1f} s")
        for loader in loaders:
            ways = {"`--resume`": (["--resume", saver], ""), "`/load`": ([], f"/load {saver}\r")}
            times = {name: spread([first_token(loader, *way) for _ in range(5)]) for name, way in ways.items()}
            row(f"First token after them under `{loader}`", "; ".join(f"{way} {taken}" for way, taken in times.items()))


def markdown() -> None:
    def rate(*flags: str) -> float:
        with start(*MODEL, "--no-save", "--temp", 0, "-n", 1500, "--ignore-eos", *flags) as screen:
            screen.wait_until(lambda: screen.current_line == ">")
            started = time.perf_counter()
            tail = b""
            screen.type("Write a long tutorial on sorting in Python, with headings, lists and code.\r")
            while b"tok/s" not in tail:  # emulating the terminal here would take a core's time from kvchat
                tail = tail[-20:] + os.read(screen.master, 1 << 16)
            return 1500 / (time.perf_counter() - started)

    as_markdown: tuple[str, ...] = ()
    as_json: tuple[str, ...] = ("--json",)
    orders = [(as_markdown, as_json), (as_json, as_markdown)] * 3
    pairs = [{flags: rate(*flags) for flags in order} for order in orders]
    ratios = [pair[as_markdown] / pair[as_json] for pair in pairs]
    row(
        "A 1,500-token reply as Markdown against `--json`",
        f"**{statistics.median(ratios):.2f}x** (pairs from {min(ratios):.2f} to {max(ratios):.2f})",
    )


def memory() -> None:
    with start("-m", smol("135M"), "-c", 512, "-n", 24, "--seed", 0) as screen:
        sizes = []
        for turn in range(300):
            assert "Error" not in screen.enter(f"Tell me a fact about the number {turn}.")
            sizes.append(psutil.Process(screen.process.pid).memory_info().rss / 1e6)
    row(
        "Memory after 50, 150 and 300 turns at `-c 512`, 135M",
        ", ".join(f"{sizes[n - 1]:.0f}" for n in (50, 150, 300)) + " MB",
    )


def turns() -> None:
    """On a tiny model, so that the model's own time hides nothing."""
    model = write_checkpoint(Path(os.environ["KVCHAT_HOME"], "tiny"))
    strategy = "streaming:budget=256"

    def cpu_seconds(process: psutil.Process) -> float:
        """With the template's sandbox. psutil counts in hundredths of a second, and Linux in nanoseconds."""
        tasks = [Path(f"/proc/{each.pid}/task") for each in (process, *process.children(recursive=True))]
        return sum(int(file.read_text().split()[0]) for task in tasks for file in task.glob("*/schedstat")) / 1e9

    def report(what: str, send: Callable[[str], object], process: psutil.Process) -> None:
        costs = {}
        for turn in range(1, 1005):
            before = cpu_seconds(process) if turn < 15 or turn > 995 else None
            send(f"Tell me a fact about the number {turn:04}.")
            if before is not None:
                costs[turn] = 1000 * (cpu_seconds(process) - before)
        early, late = (statistics.median(costs[turn] for turn in range(near - 4, near + 5)) for near in (10, 1000))
        row(
            f"CPU time of turn 1,000 against turn 10, {what}",
            f"**{late / early:.2f}x** ({late:.1f} and {early:.1f} ms)",
        )

    flags = ["-m", model, "-s", strategy, "-t", 1, "-n", 16, "--ignore-eos", "--seed", 0]
    with start(*flags) as screen:
        report("`kvchat chat`, saving", screen.enter, psutil.Process(screen.process.pid))
    chat = kvchat.load(model, strategy=strategy, threads=1, draft="none").converse()
    options = kvchat.Options(max_tokens=16, ignore_eos=True, seed=0)
    report("Python", lambda text: chat.send(text, options), psutil.Process())


if __name__ == "__main__":
    measures = choose((prompt, resume, markdown, memory, turns), sys.argv[1:], __doc__)
    with empty_home():
        header("What", "Result")
        for measure in measures:
            measure()
