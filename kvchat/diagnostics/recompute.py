"""Logits without a cache strategy: the whole text in one pass, keys and values in float32, nothing kept."""

from torch import Tensor

from kvchat.backends.base import cache_groups
from kvchat.core.plan import whole_text_plan
from kvchat.models.llama import Model
from kvchat_weights.arrays import as_tensor


def recompute(model: Model, tokens: list[int], outputs: int) -> Tensor:
    """[outputs, vocab], for the last tokens."""
    groups = cache_groups(model.config, model.backend, "f32")
    forward = model.capture([model.allocate(group, len(tokens)) for group in groups])
    return as_tensor(
        forward(whole_text_plan([group.windows for group in groups], tokens, outputs, model.allocate_states()))
    )
