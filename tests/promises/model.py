"""The checkpoints that the files in released/ were made with."""

import random

import torch
from safetensors.torch import load_file, save_file

from tests.support import write_checkpoint

STABLE_MODELS = {
    "llama": {"num_hidden_layers": 1},
    "two layers": {},
    "gemma 3": {
        "family": "gemma3_text",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 12,
        "head_dim": 8,
    },
}


def write_stable_checkpoint(folder, name):
    """Its weights come from Python's generator, so no version of torch or transformers can change them."""
    write_checkpoint(folder, **STABLE_MODELS[name])
    weights = load_file(folder / "model.safetensors")
    for key, weight in weights.items():
        generator = random.Random(key)
        noise = torch.tensor([generator.random() - 0.5 for _ in range(weight.numel())]).view(weight.shape)
        weights[key] = (1 + noise if "norm" in key else noise).to(weight.dtype)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
