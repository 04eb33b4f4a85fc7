"""Logits without a cache strategy: the whole text in one pass, keys and values in float32, nothing kept."""

import torch
from torch import Tensor

from .llama import Model
from .plan import MaskView, Plan, View


def recompute(model: Model, tokens: list[int], outputs: int) -> Tensor:
    """[outputs, vocab], for the last tokens."""
    positions = list(range(len(tokens)))
    views: dict[int | None, View] = {}
    for window in model.windows:
        causal = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril_()
        views[window] = MaskView([0], [len(tokens)], causal.triu_(1 - window) if window else causal)
    _, forward = model.with_cache(len(tokens), "f32")
    return forward(Plan(tokens, positions, positions, positions[-outputs:], views))
