"""Speed, traffic and agreement of several ranks, with gloo on loopback. Linux only. Run nothing else meanwhile.

python -m benchmarks.distributed [speed|traffic|agreement ...]
"""

import os
import statistics
import subprocess
import sys
from contextlib import suppress
from typing import Any

import psutil

from .running import BUILD_FOLDER, KVCHAT, PASSAGE, choose, header, row, run, smol


def command(mode: str | None, ranks: int, *arguments: object) -> list[object]:
    if mode is None:
        return [*KVCHAT, *arguments]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return [*torchrun, "-m", "kvchat", *arguments, "--parallel", mode]


def _median_rates(results: tuple[dict[str, Any], ...]) -> str:
    decode = statistics.median(each["decode_tok_s"] for each in results)
    prefill = statistics.median(each["prefill_tok_s"] for each in results)
    return f"{decode:.1f} / {prefill:.1f}"


def speed() -> None:
    header("Model", "Split", "One process, 2 threads", "One process, 1 thread", "2 ranks, 1 thread each")
    for size, mode, flags in (
        ("360M", "tensor", ["-s", "paged"]),
        ("1.7B", "tensor", ["-s", "paged"]),
        ("360M", "sequence", ["-s", "static-masked", "-c", 8192]),
    ):
        arguments = ["compare", "-m", smol(size), *flags, "--prompt-tokens", 256, "-n", 32, "--repeats", 1, "--json"]
        sides = [command(None, 1, *arguments, "-t", 2), command(None, 1, *arguments, "-t", 1)]
        sides.append(command(mode, 2, *arguments, "-t", 1))
        rounds = [[run(side).objects[0]["results"][0] for side in sides] for _ in range(3)]
        row(size, f"`{mode}`, `{flags[1]}`", *map(_median_rates, zip(*rounds)))


def _watched(arguments: list[object]) -> tuple[int, list[int]]:
    """Bytes over loopback, and the most memory that each rank was seen to have of its own."""
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    peaks: dict[int, int] = {}
    quiet = subprocess.DEVNULL
    with psutil.Popen(list(map(str, arguments)), stdin=quiet, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            with suppress(psutil.Error, KeyError):
                for each in process.children() if "--parallel" in arguments else [process]:
                    rank = int(each.environ().get("RANK", 0))
                    memory = each.memory_info()
                    peaks[rank] = max(peaks.get(rank, 0), memory.rss - memory.shared)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.1)
    if process.returncode:
        sys.exit(f"{arguments} failed.")
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before, [peaks[rank] for rank in sorted(peaks)]


def traffic() -> None:
    header("Split", "Ranks", "Over loopback, a token", "Private memory of each rank, MB")
    # For a single prompt, one process would map its weights, which then count as shared. For a batch it copies them.
    BUILD_FOLDER.mkdir(exist_ok=True)
    prompts = BUILD_FOLDER / "hello.txt"
    prompts.write_text("Hello\n")
    arguments: list[object] = ["complete", "--batch", prompts, "--max-batch", 1, "-m", smol("360M"), "--ignore-eos"]
    arguments += ["-s", "static-masked", "-c", 8192, "--draft", "none"]
    for mode, ranks in ((None, 1), ("tensor", 2), ("tensor", 3), ("sequence", 2), ("sequence", 3)):
        (few, _), (many, peaks) = (_watched(command(mode, ranks, *arguments, "-n", count)) for count in (1, 101))
        row(
            mode or "none",
            ranks,
            f"{(many - few) / 100 / 1e3:.0f} kB",
            ", ".join(f"{each / 1e6:.0f}" for each in peaks),
        )


def agreement() -> None:
    """Each context puts a slice boundary at position 310, which decoding crosses."""
    header("Split", "Ranks", "native", "torch")
    arguments: list[object] = ["complete", "--raw", PASSAGE, "-m", smol("135M"), "-s", "static-masked"]
    arguments += ["--kv-dtype", "f32", "--temp", 0, "-n", 40, "--ignore-eos", "--draft", "none", "--json"]
    for mode, ranks, context in (("tensor", 2, 620), ("tensor", 3, 465), ("sequence", 2, 620), ("sequence", 3, 465)):
        worst = []
        for backend in ("native", "torch"):
            flags = [*arguments, "-c", context, "--backend", backend]
            alone, split = (run(command(each, ranks, *flags)).objects[0] for each in (None, mode))
            assert alone["token_ids"] == split["token_ids"]
            assert len(alone["prompt_ids"]) in range(271, 310), "decoding must cross the boundary"
            worst.append(f"{max(abs(a - b) for a, b in zip(alone['logprobs'], split['logprobs'])):.6f}")
        row(mode, ranks, *worst)


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    for measure in choose((speed, traffic, agreement), sys.argv[1:], __doc__):
        measure()
