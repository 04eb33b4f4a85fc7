"""transformers at its fastest: a bare loop over a compiled step, greedy, with a static cache no longer than needed."""

import random

import torch
import transformers
from torch import Tensor

from kvchat_weights.shapes import HEAD

from .models import DEVICE, ON_GPU, SHAPES, checkpoint_of
from .timing import PROMPT, STEPS, rates


def load_peer(shape: str, dtype: torch.dtype) -> transformers.PreTrainedModel:
    """With the same weights as kvchat's model."""
    checkpoint = checkpoint_of(shape)
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    with DEVICE:
        model: transformers.PreTrainedModel = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, weight in model.state_dict().items():
        if not (name == HEAD and checkpoint.config.tied):
            weight.copy_(checkpoint.tensors.read(name))
    return model.eval()


@torch.no_grad()
def peer_rates(model: transformers.PreTrainedModel) -> tuple[float, float]:
    cache = transformers.StaticCache(config=model.config, max_cache_len=PROMPT + STEPS)
    compiled = torch.compile(model.forward, mode="reduce-overhead") if ON_GPU else model.forward

    def generate(tokens: int) -> None:
        cache.reset()
        ids = torch.tensor([random.choices(range(256), k=PROMPT)], device=DEVICE)
        positions = torch.arange(PROMPT, device=DEVICE)[None]
        for forward in [model.forward] + [compiled] * (tokens - 1):
            logits = forward(ids, position_ids=positions, past_key_values=cache, logits_to_keep=1).logits
            ids = logits.argmax(-1)
            positions = positions[:, -1:] + 1
            ids.item()  # waits for each token, as a chat must to show it

    return rates(generate, batch=1)


@torch.no_grad()
def peer_logits(model: transformers.PreTrainedModel, ids: list[int], count: int) -> Tensor:
    logits: Tensor = model(torch.tensor([ids], device=DEVICE), logits_to_keep=count).logits
    return logits[0].float().cpu()
