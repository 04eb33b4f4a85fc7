"""The checkpoint that the files in released/ were made with."""

import random

import torch
from safetensors.torch import load_file, save_file

from tests.support import write_checkpoint


def write_stable_checkpoint(folder):
    """Its weights come from Python's generator, so no version of torch or transformers can change them."""
    write_checkpoint(folder, num_hidden_layers=1)
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        generator = random.Random(name)
        noise = torch.tensor([generator.random() - 0.5 for _ in range(weight.numel())]).view(weight.shape)
        weights[name] = (1 + noise if "norm" in name else noise).to(weight.dtype)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
