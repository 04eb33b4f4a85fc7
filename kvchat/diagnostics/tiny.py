"""A tiny random model in awkward shapes, with every optional feature. For conformance and self-checks."""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from kvchat.backends.base import AnyBackend
from kvchat.backends.reference import TorchBackend
from kvchat.models.llama import Model
from kvchat.models.load_weights import load_llama
from kvchat_weights import open_checkpoint
from kvchat_weights.config import parse_config
from kvchat_weights.tensors import EMBEDDING, expected_shapes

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
}


def tiny_model(backend: AnyBackend, quantize: str = "none", **changes: object) -> Model:
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    config = CONFIG | changes
    for name, shape in expected_shapes(parse_config(config, "the tiny model")).items():
        noise = torch.randn(shape, generator=generator)
        if "norm" in name:
            tensors[name] = (1 + noise / 4).bfloat16()
        else:
            tensors[name] = (noise * 1.5 / shape[-1] ** 0.5).bfloat16()
    tensors[EMBEDDING][POISON] = torch.nan
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "tokenizer.json").touch()  # never read
        return load_llama(open_checkpoint(folder), backend, quantize, calibration=list(range(POISON)))


def reference_model(quantize: str = "none", **changes: object) -> Model:
    """The same model in plain torch, on the CPU."""
    backend = TorchBackend(torch.device("cpu"), torch.get_num_threads())
    return tiny_model(backend, quantize, **changes)
