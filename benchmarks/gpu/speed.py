"""What users run, beside transformers. The rows that decide most come first, in case the time runs out."""

import json
import subprocess
import time
from functools import partial

import torch
from safetensors.torch import save_file

from benchmarks.running import KVCHAT
from kvchat.models.quantization.model import format_of
from kvchat_weights.config import ExpertsSpec
from kvchat_weights.shapes import EMBEDDING, HEAD, expected_shapes

from .models import checkpoint_of, config_of, engine_of, load_model, new_backend
from .supervisor import Row
from .timing import PROMPT, STEPS, bandwidth, engine_rates, new_prompt, replay_seconds

COLUMNS = ("Shape", "What", "Weights", "Batch", "Prefill, tok/s", "Decode, tok/s", "Of bandwidth", "Note")


def bytes_per_step(shape: str, quantization: str, batch: int) -> float:
    """The matrices, and the keys and values that hold tokens halfway through the reply. Routes are random."""
    config = config_of(shape)
    key_width = sum(mixer.kv_heads * mixer.head_dim for mixer in config.attention_layers.values())
    token_bytes = 2 * key_width * 2  # a key and a value, in 16 bits
    total = float(token_bytes * (PROMPT + STEPS // 2) * batch)
    for name, size in expected_shapes(config).items():
        if len(size) == 2 and name != EMBEDDING:
            format = format_of(name, quantization)
            mlp = config.layers[0].mlp
            share = mlp.chosen / mlp.experts if isinstance(mlp, ExpertsSpec) and ".experts." in name else 1
            total += (1 - (1 - share) ** batch) * size[0] * size[1] * (format.bytes_per_weight if format else 2)
    return total


def _cells(
    shape: str, quantization: str, batch: int, prefill: float | None, decode: float, note: str = ""
) -> list[str]:
    share = bytes_per_step(shape, quantization, batch) * decode / batch / bandwidth()
    return [f"{prefill:.0f}" if prefill else "", f"{decode:.1f}", f"{share:.0%}", note]


def through_the_engine(shape: str, strategy: str, quantization: str, batch: int) -> list[str]:
    backend = new_backend()
    engine = engine_of(shape, load_model(shape, quantization, backend), strategy, batch)
    trusts = backend.trusts
    refused: set[str] = set()

    def noting_refusals(name: str) -> bool:
        if not trusts(name):
            refused.add(name)
        return name not in refused

    backend.trusts = noting_refusals
    prefill, decode = engine_rates(engine, batch)
    note = f"failed the self-check: {', '.join(sorted(refused))}" if refused else ""
    return _cells(shape, quantization, batch, prefill, decode, note)


def bare_replay(shape: str, quantization: str) -> list[str]:
    strategy = engine_of(shape, load_model(shape, quantization, new_backend()), "paged", 1).strategy
    step = replay_seconds(strategy, batch=1, depth=PROMPT + STEPS // 2)
    return _cells(shape, quantization, 1, None, 1 / step, f"{step * 1e3:.3f} ms")


def peer(shape: str) -> list[str]:
    from .peer import load_peer, peer_rates  # transformers takes seconds to import

    return _cells(shape, "none", 1, *peer_rates(load_peer(shape, new_backend().dtype)))


def accuracy(shape: str) -> list[str]:
    from .peer import load_peer, peer_logits

    ids = torch.randint(256, (PROMPT + STEPS,), generator=torch.Generator().manual_seed(0)).tolist()
    backend = new_backend()
    exact = peer_logits(load_peer(shape, torch.float32), ids, STEPS)
    theirs = peer_logits(load_peer(shape, backend.dtype), ids, STEPS)
    strategy = engine_of(shape, load_model(shape, "none", backend), "paged", 1).strategy
    sequence = strategy.open()
    strategy.prefill([sequence], [ids[:PROMPT]])
    ours = torch.cat([strategy.step([sequence], [[token]])[0] for token in ids[PROMPT:]]).cpu()
    errors = [float((logits - exact).square().mean().sqrt()) for logits in (ours, theirs)]
    return ["", "", "", f"RMS from float32: {errors[0]:.2g}; transformers {errors[1]:.2g}"]


def command_line(shape: str) -> list[str]:
    """The second of two runs, by its own timings. They include the capture of its graphs."""
    checkpoint = checkpoint_of(shape)
    names = [name for name in expected_shapes(checkpoint.config) if not (name == HEAD and checkpoint.config.tied)]
    save_file({name: checkpoint.tensors.read(name).cpu() for name in names}, checkpoint.folder / "model.safetensors")
    flags = ["-m", str(checkpoint.folder), "--raw", "--ignore-eos", "-n", str(1 + STEPS), "--draft", "none", "--json"]
    for _ in range(2):
        started = time.perf_counter()
        printed = subprocess.run([*KVCHAT, "complete", new_prompt(), *flags], stdout=subprocess.PIPE, check=True).stdout
    reply = json.loads(printed)
    note = f"{time.perf_counter() - started:.1f} s from start to exit, on the {reply['backend']} back end"
    timings = reply["timings"]
    return _cells(shape, "none", 1, PROMPT / timings["prefill_s"], STEPS / timings["decode_s"], note)


def rows(shapes: list[str]) -> list[Row]:
    dense = [shape for shape in shapes if not config_of(shape).has_experts]  # the peer names its experts otherwise

    def engine(strategy: str, quantization: str, batch: int) -> list[Row]:
        measure = partial(through_the_engine, strategy=strategy, quantization=quantization, batch=batch)
        return [Row((shape, strategy, quantization, str(batch)), partial(measure, shape)) for shape in shapes]

    def replay(quantization: str) -> list[Row]:
        return [
            Row((shape, "bare replay", quantization, "1"), partial(bare_replay, shape, quantization))
            for shape in shapes
        ]

    return [
        *engine("paged", "none", 1),
        *replay("none"),
        *engine("paged", "q4", 1),
        *replay("q4"),
        *engine("static-masked", "none", 1),
        *(Row((shape, "transformers", "none", "1"), partial(peer, shape)) for shape in dense),
        *engine("block-mask-sliced", "none", 1),
        *(Row((shape, "logit error", "none", "1"), partial(accuracy, shape)) for shape in dense),
        *engine("paged", "q8", 1),
        *(row for quantization in ("none", "q8", "q4") for row in engine("paged", quantization, 8)),
        *engine("static-masked", "none", 8),
        *engine("block-mask-sliced", "none", 8),
        Row((shapes[0], "kvchat complete", "none", "1"), partial(command_line, shapes[0])),
    ]
