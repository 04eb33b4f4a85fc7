"""The CUDA back end beside transformers with a compiled static cache, on random weights. Prints Markdown.

python3 benchmarks/gpu_check.py speed [SHAPE ...]
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from kvchat.backends.cuda.backend import CudaBackend
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.selfcheck import guard
from kvchat.models.llama import Model
from kvchat.models.load_weights import load_llama
from kvchat_weights import Checkpoint
from kvchat_weights.config import parse_config
from kvchat_weights.tensors import Tensors, parameter_count

from .running import header, row

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8, 128256, True),
    "Llama-3.1-8B": (4096, 14336, 32, 32, 8, 128256, False),
    "tiny": (32, 64, 1, 2, 1, 100, False),  # with TRITON_INTERPRET=1, tries this script without a GPU
}
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
PROMPT, STEPS, CONTEXT = (512, 128, 1024) if ON_GPU else (8, 2, 128)
PRECISION = "bf16" if ON_GPU and torch.cuda.get_device_capability() >= (8, 0) else "f16"

Feed = Callable[[list[int], int], torch.Tensor]  # (tokens, their first position) -> the last one's logits


class TensorsOf(Tensors):
    """Stands in for a checkpoint's files. As a subclass, it is held to their methods by the type checker."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        self._state: dict[str, torch.Tensor] = model.state_dict()
        self._tied: bool = model.config.tie_word_embeddings

    def __contains__(self, name: str) -> bool:
        return name in self._state

    def read(self, name: str, rows: slice = slice(None), columns: slice = slice(None)) -> torch.Tensor:
        return self._state[name]

    def head_is_embedding(self, rows: slice = slice(None)) -> bool:
        return self._tied


def bandwidth() -> float:
    block = torch.ones(1 << (29 if ON_GPU else 20), device=DEVICE)
    rates = []
    for _ in range(11):
        started = time.perf_counter()
        torch.stack([block.sum() for _ in range(10)]).tolist()
        rates.append(10 * block.nbytes / (time.perf_counter() - started))
    return statistics.median(rates)


def transformers_feed(model: transformers.PreTrainedModel) -> Feed:
    cache = transformers.StaticCache(config=model.config, max_cache_len=CONTEXT)
    compiled = torch.compile(model.forward, mode="reduce-overhead") if ON_GPU else model.forward

    def feed(tokens: list[int], start: int) -> torch.Tensor:
        if start == 0:
            cache.reset()
        ids = torch.tensor([tokens], device=DEVICE)
        positions = torch.arange(start, start + len(tokens), device=DEVICE)
        forward = compiled if start else model.forward
        logits: torch.Tensor = forward(
            ids, position_ids=positions[None], past_key_values=cache, logits_to_keep=1
        ).logits
        return logits[0, -1]

    return feed


def kvchat_feed(llama: Model, name: str) -> Feed:
    strategy = parse_strategy(name).attach(llama, CONTEXT)
    sequence = strategy.open()

    def feed(tokens: list[int], start: int) -> torch.Tensor:
        if start:
            return strategy.step([sequence], [tokens])[0, 0]
        strategy.truncate(sequence, 0)
        strategy.forget()
        return strategy.prefill([sequence], [tokens])[0]

    return feed


def measure(feed: Feed, ids: list[int]) -> tuple[float, float, torch.Tensor]:
    """Prefill and decode rates, and the steps' logits. Both sides bring each argmax to the host, as a chat must."""
    prefill = []
    decode = []
    for _ in range(5):
        started = time.perf_counter()
        int(feed(ids[:PROMPT], 0).argmax())
        prefilled = time.perf_counter()
        for position in range(PROMPT, len(ids)):
            int(feed([ids[position]], position).argmax())
        prefill.append(PROMPT / (prefilled - started))
        decode.append(STEPS / (time.perf_counter() - prefilled))
    feed(ids[:PROMPT], 0)
    logits = torch.stack([feed([ids[position]], position).float().cpu() for position in range(PROMPT, len(ids))])
    return statistics.median(prefill[2:]), statistics.median(decode[2:]), logits


@torch.no_grad()
def benchmark(name: str, ceiling: float) -> None:
    settings = dict(zip(FIELDS, SHAPES[name])) | {"max_position_embeddings": 8192}
    backend = CudaBackend(DEVICE, 2, PRECISION)
    config = parse_config(settings | {"model_type": "llama"}, name)
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**settings), dtype=backend.dtype)
    ids = torch.randint(config.vocab_size, (PROMPT + STEPS,)).tolist()
    if ON_GPU:
        guard(backend, config, "auto")
    llama = load_llama(Checkpoint(name, Path(), config, TensorsOf(model), {}, frozenset()), backend)
    results = {"transformers": measure(transformers_feed(model.eval()), ids)}
    for strategy in ("paged", "static-masked", "block-mask-sliced"):
        results[strategy] = measure(kvchat_feed(llama, strategy), ids)
    del llama
    exact = model.float()(torch.tensor([ids], device=DEVICE), logits_to_keep=STEPS).logits[0].cpu()

    weights = parameter_count(config) - (0 if config.tied else config.vocab_size * config.hidden_size)
    read = 2 * (weights + 2 * config.layers * config.kv_heads * config.head_dim * (PROMPT + STEPS // 2))
    for side, (prefill, decode, logits) in results.items():
        error = (logits - exact).square().mean().sqrt()
        row(name, side, f"{prefill:.0f}", f"{decode:.1f}", f"{read * decode / ceiling:.0%}", f"{error:.2g}")


if __name__ == "__main__":
    if not ON_GPU and sys.argv[1:] != ["tiny"]:
        sys.exit("torch sees no GPU, so there is nothing to measure.")
    measured = bandwidth()
    print(f"{CudaBackend(DEVICE, 2, PRECISION).describe()}; reads {measured / 1e9:.0f} GB/s; torch {torch.__version__}")
    header("Shape", "Engine", "Prefill, tok/s", "Decode, tok/s", "Of bandwidth", "RMS logit error from float32")
    for shape in sys.argv[1:] or list(SHAPES)[:2]:
        benchmark(shape, measured)
