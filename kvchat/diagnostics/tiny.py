"""A tiny random model in awkward shapes, with every optional feature. For conformance and self-checks."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from kvchat.backends.base import AnyBackend
from kvchat.backends.reference import TorchBackend
from kvchat.core.formats import Weight
from kvchat.core.quantized import select
from kvchat.models.assemble import Slice, assemble
from kvchat.models.blocks import block_format, pack_pieces
from kvchat.models.llama import Model
from kvchat.models.load_weights import load_llama
from kvchat_weights import Checkpoint, Config
from kvchat_weights.arrays import convert
from kvchat_weights.blocks import BLOCK_TYPES, Blocks, BlockType
from kvchat_weights.layout import TensorLayout
from kvchat_weights.mapping import list_tensors
from kvchat_weights.parsing import parse_config
from kvchat_weights.shapes import EMBEDDING, expected_shapes
from kvchat_weights.tensors import Tensors

POISON = 66  # the last token, whose embedding is NaN
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": POISON + 1,
    "hidden_size": 44,
    "intermediate_size": 75,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "attention_bias": True,
    "use_sliding_window": True,
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention"],
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
}
TRAITS = ("has_sinks", "norms_values")  # of attention. They change what its kernels do


def _config_with(changes: dict[str, Any]) -> Config:
    config = parse_config(CONFIG | changes, "the tiny model")
    layers = list(config.layers)
    for number, mixer in config.attention_layers.items():
        mixer = replace(mixer, **{name: changes[name] for name in TRAITS if name in changes})
        layers[number] = replace(layers[number], mixer=mixer)
    return replace(config, layers=tuple(layers), mlp_bias=changes.get("mlp_bias", False))


def tiny_model(backend: AnyBackend, quantize: str = "none", **changes: object) -> Model:
    """`quantize` may also be the name of a format of blocks. `changes` are to config.json, or one of TRAITS."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    config = _config_with(changes)
    for name, shape in expected_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if "norm" in name:
            tensors[name] = (1 + noise / 4).bfloat16()
        else:
            tensors[name] = (noise * 1.5 / shape[-1] ** 0.5).bfloat16()
    tensors[EMBEDDING][POISON] = torch.nan
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save_file(tensors, path)
        stored = Tensors(path, list_tensors(path)[0], config, TensorLayout())
        checkpoint = Checkpoint(folder, path.parent, config, stored, generation={}, eos_ids=frozenset())
        if kinds := [kind for kind in BLOCK_TYPES.values() if block_format(kind).name == quantize]:
            return _with_random_blocks(checkpoint, backend, itertools.cycle(kinds))
        return load_llama(checkpoint, backend, quantize, calibration=list(range(POISON)))


def random_blocks(kind: BlockType, outputs: int, inputs: int, generator: np.random.Generator) -> Blocks:
    """Any bytes are valid codes and steps. The scales keep the weights below inputs ** -0.5 or so."""
    row_bytes = -(-inputs // kind.weights) * kind.nbytes
    blocks = kind.decode(generator.integers(256, size=(outputs, row_bytes), dtype=np.uint8))
    unit = np.ones(blocks.scales.shape, dtype=np.float32)
    scale_type = blocks.scales.dtype
    blocks = blocks._replace(scales=unit, offsets=None if blocks.offsets is None else unit * -(1 << kind.bits - 1))
    factors = generator.uniform(1, 3, unit.shape) / blocks.values().std() / (2 * inputs**0.5)
    offsets = None if blocks.offsets is None else (blocks.offsets * factors).astype(np.float16)
    return blocks._replace(scales=convert(factors, scale_type), offsets=offsets)


def _with_random_blocks(checkpoint: Checkpoint, backend: AnyBackend, kinds: Iterator[BlockType]) -> Model:
    """Each matrix has the next of these types."""
    generator = np.random.default_rng(0)

    def weight(part: Slice, kind: BlockType) -> Weight:
        whole = pack_pieces([random_blocks(kind, len(part.rows), len(part.columns), generator)])
        return select(replace(whole, inputs=len(part.columns)), part.rows, part.columns)

    def matrix(parts: list[Slice]) -> object:
        if parts[0].experts:
            return backend.pack_experts(map(weight, parts, itertools.repeat(next(kinds))), parts[0].experts)
        return backend.pack_matrix(map(weight, parts, kinds), None)

    return assemble(checkpoint, backend, matrix, quantize="gguf")


def reference_model(quantize: str = "none", **changes: object) -> Model:
    """The same model in plain torch, on the CPU."""
    backend = TorchBackend(torch.device("cpu"), torch.get_num_threads())
    return tiny_model(backend, quantize, **changes)
