"""kvchat and its peers, in alternating rounds. Ratios are taken within a round, and then their median."""

import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import kvchat
from kvchat.core.states import state_places
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import synthetic
from kvchat.models.quantization.model import quantized_bytes
from kvchat.system.machine import usable_cores
from kvchat_weights import open_checkpoint
from kvchat_weights.config import ExpertsSpec
from kvchat_weights.layout import expert_in
from kvchat_weights.shapes import EMBEDDING, loaded_shapes, parameter_count

from .checkpoints import model_labelled
from .conversion import gguf_file
from .page import Table
from .peers import DECODE, PREFILL
from .running import BUILD_FOLDER, VOCAB

TABLE = Table(
    "peers",
    ("Model", "Weights", "Depth"),
    ("Prefill", "Faster peer", "Ratio", "Decode", "Faster peer", "Ratio", "Of bandwidth"),
)
PEER_FORMATS = {"none": "f16", "q8": "Q8_0", "q4": "Q4_0"}

Rates = dict[str, float]


class Case(NamedTuple):
    size: str
    quantize: str = "none"
    depth: int = 0
    peers: tuple[str, ...] = ("llama.cpp", "ik_llama.cpp")
    rounds: int = 3
    file_format: str = ""  # of a GGUF file that all sides read

    @property
    def model(self) -> str:
        if self.file_format:
            return str(gguf_file(model_labelled(self.size), self.file_format, with_tokenizer=True))
        return model_labelled(self.size)


class Round(NamedTuple):
    peers: dict[str, Rates]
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


def bytes_read(model: str, quantize: str) -> float:
    """Of the weights, for one token. A file's matrices may differ in type, so each counts for itself."""
    checkpoint = open_checkpoint(model)
    config = checkpoint.config
    if quantize != "none":
        looked_up = 0 if config.tied else config.vocab_size * config.hidden_size
        share = (parameter_count(config, for_one_token=True) - looked_up) / parameter_count(config)
        return share * weight_bytes(model, quantize)
    total = 0.0
    for name in loaded_shapes(config, tied=False).keys() - {EMBEDDING}:
        mlp = None if expert_in(name) is None else config.layers[int(name.split(".")[2])].mlp
        total += checkpoint.tensors.nbytes(name) * (mlp.chosen / mlp.experts if isinstance(mlp, ExpertsSpec) else 1)
    return total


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

    def __init__(self, contender: Contender, depth: int) -> None:
        self.contender = contender
        self.workload = synthetic(VOCAB, PREFILL, DECODE, depth)
        self.contender.run(synthetic(VOCAB, 8, 8, depth))  # fills the context, and warms up

    def cache_bytes(self) -> int:
        """What the last step read."""
        strategy = self.contender.strategy
        return strategy.usage().read + 4 * state_places(strategy.model.config)[1].state

    def measure(self) -> Rates:
        prefill, decode = self.contender.run(self.workload)
        return {"prefill_tok_s": PREFILL / prefill, "decode_tok_s": DECODE / decode}


def rate_cells(rounds: list[Round], key: str) -> list[str]:
    """Our rate, the faster peer's, and our ratio to it. The faster peer is the one to which that ratio is lowest."""
    ratios = {peer: median(each.ours[key] / each.peers[peer][key] for each in rounds) for peer in rounds[0].peers}
    faster = min(ratios, key=lambda peer: ratios[peer])
    ours = median(each.ours[key] for each in rounds)
    theirs = median(each.peers[faster][key] for each in rounds)
    return [f"{ours:.1f}", f"{theirs:.1f} {faster}", f"**{ratios[faster]:.2f}x**"]


def bandwidth_cell(bytes_read: float, decode_rates: list[float], bandwidths: list[float]) -> str:
    share = median(bytes_read * rate / probed for rate, probed in zip(decode_rates, bandwidths))
    return f"{share:.0%} of {median(bandwidths) / 1e9:.0f} GB/s"


def figures(case: Case) -> list[str]:
    with ExitStack() as stack:
        peers = {peer: stack.enter_context(peer_side(peer, case)) for peer in case.peers}
        engine = kvchat.load(case.model, quantize=case.quantize, max_batch=1, draft="none")
        ours = OurSide(Contender(engine.strategy, batch=1), case.depth)
        rounds = [
            Round({peer: measure() for peer, measure in peers.items()}, ours.measure(), bandwidth())
            for _ in range(case.rounds)
        ]
    read = bytes_read(case.model, case.quantize) + ours.cache_bytes()
    decode_rates = [each.ours["decode_tok_s"] for each in rounds]
    share = bandwidth_cell(read, decode_rates, [each.bandwidth for each in rounds])
    return [*rate_cells(rounds, "prefill_tok_s"), *rate_cells(rounds, "decode_tok_s"), share]


def record(case: Case) -> None:
    weights = case.file_format or ("exact" if case.quantize == "none" else case.quantize)
    TABLE.record(case.size, weights, f"{case.depth:,}", *figures(case))
