"""kvchat and a peer, in alternating pairs. Ratios are taken within a pair, and then their median."""

import functools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import kvchat
from kvchat.compare import Contender, synthetic
from kvchat.machine import usable_cores
from kvchat.storage import cache_folder
from kvchat_weights import open_checkpoint
from kvchat_weights.tensors import parameter_count

from .peers import DECODE, GGUF_FOLDER, PREFILL
from .running import header, row, smol

PAIRS = {"360M": 5}  # elsewhere, 3
PEER_FORMATS = {"none": "f16", "q8": "Q8_0", "q4": "Q4_0"}


@functools.cache
def bandwidth_probe() -> Path:
    GGUF_FOLDER.parent.mkdir(exist_ok=True)
    source, binary = Path(__file__).with_name("bandwidth.c"), GGUF_FOLDER.parent / "bandwidth"
    subprocess.run(["cc", "-O3", "-march=native", "-pthread", source, "-o", binary], check=True)
    return binary


def bandwidth() -> float:
    return float(subprocess.check_output([bandwidth_probe(), str(usable_cores())]))


def weight_bytes(model: str, quantize: str) -> int:
    checkpoint = open_checkpoint(model)
    if quantize == "none":
        return parameter_count(checkpoint.config) * checkpoint.tensors.item_bytes
    folder = max(cache_folder("weights").glob(f"*-{checkpoint.tensors.identity[:16]}-*"))
    # q4 shares with q8 the matrices that it keeps at 8 bits.
    files = {path.name.split(".weight")[0]: path for kind in ("q8", quantize) for path in folder.glob(f"*.{kind}.*")}
    return sum(path.stat().st_size for path in files.values())


def table(cases: list[tuple[str, str, int, str]]) -> None:
    """Each case is a model's size, its -q, a depth and a peer."""
    header("Model", "`-q`", "Depth", "Peer", "Decode", "Peer's", "Ratio", "Of bandwidth", "Prefill", "Peer's", "Ratio")
    for size, quantize, depth, peer in cases:
        model, format, pairs = smol(size), PEER_FORMATS[quantize], []
        ours = OurSide(model, quantize, depth)
        command = [sys.executable, "-m", "benchmarks.peers", peer, model, format, str(depth), str(usable_cores())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            for _ in range(PAIRS.get(size, 3) if peer == "llama.cpp" and not depth else 3):
                print(file=process.stdin, flush=True)
                theirs = json.loads(process.stdout.readline())
                pairs.append((ours.measure(), theirs, bandwidth()))

        def cells(key: str, pairs: list = pairs) -> list[str]:
            each = [(own[key], other[key], own[key] / other[key]) for own, other, _ in pairs]
            own, other, ratio = map(statistics.median, zip(*each))
            return [f"{own:.1f}", f"{other:.1f}", f"**{ratio:.2f}x**"]

        read = weight_bytes(model, quantize) + ours.contender.strategy.usage().read
        share = statistics.median(read * own["decode_tok_s"] / ceiling for own, _, ceiling in pairs)
        label = f"{peer} {format}" if peer == "llama.cpp" else peer
        of = f"{share:.0%} of {statistics.median(ceiling for *_, ceiling in pairs) / 1e9:.0f} GB/s"
        row(size, quantize, depth, label, *cells("decode_tok_s"), of, *cells("prefill_tok_s"))


class OurSide:
    """The timed runs of `kvchat compare`, without its recomputation."""

    def __init__(self, model: str, quantize: str, depth: int) -> None:
        self.contender = Contender(kvchat.load(model, quantize=quantize, max_batch=1).strategy, batch=1)
        self.workload = synthetic(30000, PREFILL, DECODE, depth)
        self.contender.run(synthetic(30000, 8, 8, depth))  # fills the context, and warms up

    def measure(self) -> dict[str, float]:
        prefill, decode = self.contender.run(self.workload)
        return {"prefill_tok_s": PREFILL / prefill, "decode_tok_s": DECODE / decode}
