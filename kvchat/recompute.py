"""Logits without a cache strategy: the whole text in one pass, keys and values in float32, nothing kept."""

import torch
from torch import Tensor

from .llama import Model
from .plan import MaskView, Plan, View


def whole_text_plan(model: Model, tokens: list[int], outputs: int) -> Plan:
    positions = list(range(len(tokens)))
    views: dict[int | None, View] = {}
    for window in model.windows:
        causal = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril_()
        views[window] = MaskView([0], [len(tokens)], causal.triu_(1 - window) if window else causal)
    return Plan(tokens, positions, positions, positions[-outputs:], views)


def recompute(model: Model, tokens: list[int], outputs: int) -> Tensor:
    """[outputs, vocab], for the last tokens."""
    _, forward = model.with_cache(len(tokens), "f32")
    return forward(whole_text_plan(model, tokens, outputs))
