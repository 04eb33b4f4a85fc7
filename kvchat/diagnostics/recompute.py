"""Logits without a cache strategy: the whole text in one pass, keys and values in float32, nothing kept."""

from torch import Tensor

from kvchat.core.plan import whole_text_plan
from kvchat.models.llama import Model


def recompute(model: Model, tokens: list[int], outputs: int) -> Tensor:
    """[outputs, vocab], for the last tokens."""
    _, forward = model.with_cache(len(tokens), "f32")
    return forward(whole_text_plan(model.windows, tokens, outputs))
