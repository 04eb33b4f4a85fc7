"""kvchat and its peers, in alternating rounds. Ratios are taken within a round, and then their median."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import NamedTuple

import kvchat
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import synthetic
from kvchat.models.quantization.model import quantized_bytes
from kvchat.system.machine import usable_cores
from kvchat_weights import open_checkpoint
from kvchat_weights.tensors import parameter_count

from .conversion import gguf_file
from .peers import DECODE, PREFILL
from .running import BUILD_FOLDER, VOCAB, header, row, smol

PEER_FORMATS = {"none": "f16", "q8": "Q8_0", "q4": "Q4_0"}

Rates = dict[str, float]


class Case(NamedTuple):
    size: str
    quantize: str
    depth: int
    peers: tuple[str, ...]
    rounds: int = 3
    file_format: str = ""  # of a GGUF file that all sides read

    @property
    def model(self) -> str:
        if self.file_format:
            return str(gguf_file(smol(self.size), self.file_format, with_tokenizer=True))
        return smol(self.size)


class Round(NamedTuple):
    peers: list[Rates]
    ours: Rates
    bandwidth: float


@functools.cache
def bandwidth_probe() -> Path:
    BUILD_FOLDER.mkdir(exist_ok=True)
    source = Path(__file__).with_name("bandwidth.c")
    binary = BUILD_FOLDER / "bandwidth"
    subprocess.run(["cc", "-O3", "-march=native", "-pthread", source, "-o", binary], check=True)
    return binary


def bandwidth() -> float:
    return float(subprocess.check_output([bandwidth_probe(), str(usable_cores())]))


def weight_bytes(model: str, quantize: str) -> float:
    checkpoint = open_checkpoint(model)
    if quantize == "none":
        return parameter_count(checkpoint.config) * checkpoint.tensors.item_bytes
    return quantized_bytes(checkpoint.config, quantize)


@contextmanager
def peer_side(peer: str, case: Case) -> Iterator[Callable[[], Rates]]:
    """The peer runs in a process of its own, which is idle between its turns."""
    arguments = [peer, case.model, PEER_FORMATS[case.quantize], str(case.depth), str(usable_cores())]
    command = [sys.executable, "-m", "benchmarks.peers", *arguments]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):

        def next_line() -> str:
            assert process.stdout
            if line := process.stdout.readline():
                return line
            log.seek(0)
            sys.exit(f"{peer} failed:\n{log.read()[-2000:]}")

        def measure() -> Rates:
            print(file=process.stdin, flush=True)
            rates: Rates = json.loads(next_line())
            return rates

        next_line()  # it has loaded and warmed up
        yield measure


class OurSide:
    """The timed runs of `kvchat compare`, without its recomputation."""

    def __init__(self, case: Case) -> None:
        engine = kvchat.load(case.model, quantize=case.quantize, max_batch=1)
        self.contender = Contender(engine.strategy, batch=1)
        self.workload = synthetic(VOCAB, PREFILL, DECODE, case.depth)
        self.contender.run(synthetic(VOCAB, 8, 8, case.depth))  # fills the context, and warms up

    def measure(self) -> Rates:
        prefill, decode = self.contender.run(self.workload)
        return {"prefill_tok_s": PREFILL / prefill, "decode_tok_s": DECODE / decode}


def rate_cells(rounds: list[Round], key: str) -> list[str]:
    """Our rate, then each peer's with our ratio to it. The lowest ratio is bold."""
    by_peer = list(zip(*(each.peers for each in rounds)))
    ratios = [median(each.ours[key] / rates[key] for each, rates in zip(rounds, runs)) for runs in by_peer]
    cells = [f"{median(each.ours[key] for each in rounds):.1f}"]
    for runs, ratio in zip(by_peer, ratios):
        stars = "**" if ratio == min(ratios) else ""
        cells.append(f"{median(rates[key] for rates in runs):.1f}, {stars}{ratio:.2f}x{stars}")
    return cells


def measure_case(case: Case) -> None:
    with ExitStack() as stack:
        peers = [stack.enter_context(peer_side(peer, case)) for peer in case.peers]
        ours = OurSide(case)
        rounds = [Round([peer() for peer in peers], ours.measure(), bandwidth()) for _ in range(case.rounds)]
    read = weight_bytes(case.model, case.quantize) + ours.contender.strategy.usage().read
    share = median(read * each.ours["decode_tok_s"] / each.bandwidth for each in rounds)
    of_bandwidth = f"{share:.0%} of {median(each.bandwidth for each in rounds) / 1e9:.0f} GB/s"
    prefill = rate_cells(rounds, "prefill_tok_s")
    decode = rate_cells(rounds, "decode_tok_s")
    row(case.size, case.file_format or case.quantize, case.depth, *prefill, *decode, of_bandwidth)


def table(cases: list[Case]) -> None:
    for peers, alike in groupby(cases, key=lambda case: case.peers):
        header("Model", "`-q`", "Depth", "Prefill", *peers, "Decode", *peers, "Of bandwidth")
        for case in alike:
            measure_case(case)
