"""Models of published shapes with random weights, made on the device: no download, and no wait for a quantisation."""

import functools
import json
import math
import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from benchmarks.checkpoints import QWEN3_30B_A3B
from kvchat.api.engine import Engine
from kvchat.api.frontend import Frontend
from kvchat.backends.cuda.backend import CudaBackend
from kvchat.backends.torch_weights import Linear
from kvchat.cache.registry import parse_strategy
from kvchat.cache.sizing import choose_context
from kvchat.core.formats import PANEL, RUN, Format, Packed, Weight
from kvchat.core.quantized import pack
from kvchat.diagnostics.guard import guard
from kvchat.generation.scheduler import Scheduler
from kvchat.models.assemble import Slice, assemble
from kvchat.models.llama import Model
from kvchat.models.quantization.encode import quantize
from kvchat.models.quantization.model import format_of
from kvchat.text.prompts import Prompter
from kvchat_weights import Checkpoint, Config
from kvchat_weights.arrays import Numpy, as_tensor
from kvchat_weights.parsing import parse_config
from kvchat_weights.shapes import expected_shapes
from kvchat_weights.tensors import Tensors

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
    "max_position_embeddings",
)
LLAMAS = {
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8, 128256, True, 131072),
    "Llama-3.1-8B": (4096, 14336, 32, 32, 8, 128256, False, 131072),
    "tiny": (32, 64, 1, 2, 1, 300, False, 128),  # small enough for Triton's interpreter
}
SHAPES: dict[str, dict[str, Any]]
SHAPES = {name: dict(zip(FIELDS, sizes), model_type="llama") for name, sizes in LLAMAS.items()}
SHAPES["Qwen3-30B-A3B"] = QWEN3_30B_A3B
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}  # what both Llamas publish


def config_of(shape: str) -> Config:
    return parse_config(SHAPES[shape], shape)


def new_backend() -> CudaBackend:
    has_bf16 = ON_GPU and torch.cuda.get_device_capability() >= (8, 0)
    return CudaBackend(DEVICE, 2, "bf16" if has_bf16 else "f16")


class RandomTensors(Tensors):
    """Stands in for a checkpoint's files. As a subclass, it is held to their methods by the type checker."""

    def __init__(self, config: Config) -> None:
        self.shapes = expected_shapes(config)
        self._tied = config.tied

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def read(self, name: str) -> Tensor:
        """Always the same for one name."""
        if len(self.shapes[name]) == 1:  # the peer reads its norms here, and must get the same as kvchat
            return torch.tensor(self.floats(name), dtype=torch.bfloat16, device=DEVICE)
        generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
        return torch.randn(self.shapes[name], generator=generator, dtype=torch.bfloat16, device=DEVICE) * 0.02

    def floats(self, name: str, rows: slice = slice(None)) -> Numpy:
        """kvchat reads its norms here."""
        return np.ones(self.shapes[name], dtype=np.float32)

    def head_is_embedding(self, rows: slice = slice(None)) -> bool:
        return self._tied


@functools.cache
def checkpoint_of(shape: str) -> Checkpoint:
    """Its folder has all but the weights. Each letter of a prompt is one token."""
    config = config_of(shape)
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"Ġword{number}" for number in range(config.vocab_size - len(pieces))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()

    folder = Path(os.environ["KVCHAT_HOME"], shape)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(SHAPES[shape]))
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    return Checkpoint(shape, folder, config, RandomTensors(config), SAMPLING, frozenset())


@functools.cache
def _random_panel(inputs: int, format: Format) -> Packed:
    return pack(quantize(torch.randn(PANEL, inputs) * 0.02, format, balance=torch.ones(inputs + -inputs % RUN)))


def _random_quantized(part: Slice, format: Format) -> Weight:
    """One real panel, repeated. The time of a product does not depend on its codes."""
    panel = _random_panel(len(part.columns), format)
    panels = math.ceil(len(part.rows) / PANEL)
    planes = {name: as_tensor(plane).to(DEVICE).repeat(panels, 1) for name, plane in panel.planes.items()}
    return replace(panel, outputs=len(part.rows), planes=planes)


def load_model(shape: str, quantization: str, backend: CudaBackend, checked: bool = ON_GPU) -> Model:
    """`checked` runs the kernels' self-check, which would take minutes in the interpreter."""
    checkpoint = checkpoint_of(shape)
    if checked:
        guard(backend, checkpoint.config, "auto")

    def weight(part: Slice) -> Weight:
        format = format_of(part.weight, quantization)
        return _random_quantized(part, format) if format else checkpoint.tensors.read(part.weight)

    def matrix(parts: list[Slice]) -> Linear:
        weights = map(weight, parts)
        return (
            backend.pack_experts(weights, parts[0].experts) if parts[0].experts else backend.pack_matrix(weights, None)
        )

    return assemble(checkpoint, backend, matrix, quantize=quantization)


def engine_of(shape: str, model: Model, strategy: str, batch: int) -> Engine:
    """As kvchat.load() makes it, with the default context."""
    context = choose_context(model.config, None)
    prompter = Prompter(checkpoint_of(shape), context, None, None)
    scheduler = Scheduler(parse_strategy(strategy).attach(model, context, batch))
    return Engine(Frontend(prompter, scheduler, shape, load_s=0))
