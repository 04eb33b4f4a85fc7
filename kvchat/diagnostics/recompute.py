"""Logits without a cache strategy: the whole text in one pass, keys and values in float32, nothing kept."""

from torch import Tensor

from kvchat.core.plan import whole_text_plan
from kvchat.models.llama import Model
from kvchat_weights.arrays import as_tensor


def recompute(model: Model, tokens: list[int], outputs: int) -> Tensor:
    """[outputs, vocab], for the last tokens."""
    _, forward = model.with_cache(len(tokens), "f32")
    return as_tensor(forward(whole_text_plan(model.windows, tokens, outputs)))
