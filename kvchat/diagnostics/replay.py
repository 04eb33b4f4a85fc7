"""Logits for a text that was evicted from, with no gather and no second rotation.

Every key is kept as it was before RoPE. Each stretch between two evictions attends to those that the strategy says it
kept, at the positions that it gave them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.backends.base import cache_shape
from kvchat.backends.reference import Inputs, TorchOps
from kvchat.backends.torch_cache import TorchCache
from kvchat.cache.survivors import Survivors
from kvchat.models.llama import Model


def replay(model: Model, tokens: list[int], evictions: list[Survivors]) -> Tensor:
    """[tokens, vocab]. The model is in plain torch, on the CPU."""
    config = model.config
    starts = [Survivors.none(config.layers, config.kv_heads), *evictions]
    stops = [each.length for each in evictions] + [len(tokens)]
    return model.forward(_ReplayOps(model, tokens, list(zip(starts, stops))))


class _ReplayOps(TorchOps):
    def __init__(self, model: Model, tokens: list[int], stretches: list[tuple[Survivors, int]]) -> None:
        places = list(range(len(tokens)))
        cache = TorchCache(cache_shape(model.config, model.backend, "f32"), len(tokens), torch.device("cpu"))
        super().__init__(Inputs(torch.tensor([tokens, places, places]), None, {}), cache, torch.float32)
        self._model = model
        self._stretches = stretches

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        return super().rotate_and_store(qkv, None, layer, norms, eps)

    def attend(self, q: Tensor, layer: int, window: int | None) -> Tensor:
        config = self._model.config
        queries = q.view(len(q), config.kv_heads, -1, config.head_dim).permute(1, 2, 0, 3)
        keys, values = self.cache.layers[layer].data.transpose(1, 2)[:, :, None]  # [KV heads, 1, tokens, head_dim]
        attended = []
        for survivors, stop in self._stretches:
            held = survivors.extended_to(stop)
            indices = torch.tensor(held.indices[layer])[:, None, :, None]
            key_positions = torch.tensor(held.positions[layer])[:, None]
            query_positions = key_positions[:, :, survivors.slots :]
            ages = query_positions[..., None] - key_positions[:, :, None]
            attended.append(
                F.scaled_dot_product_attention(
                    self._rotated(queries[:, :, survivors.length : stop], query_positions, layer),
                    self._rotated(keys.take_along_dim(indices, dim=2), key_positions, layer),
                    values.take_along_dim(indices, dim=2),
                    attn_mask=(ages >= 0) & (ages < (window or torch.inf)),
                    enable_gqa=True,
                )
            )
        return torch.cat(attended, dim=2).permute(2, 0, 1, 3).flatten(1)

    def _rotated(self, heads: Tensor, positions: Tensor, layer: int) -> Tensor:
        rope = self._model.config.ropes[layer]
        if rope is None:
            return heads
        frequencies = self._model.frequencies[rope]
        turns = torch.exp(1j * positions[..., None] * frequencies) * torch.where(frequencies == 0, 1, rope.amplitude)
        turned = torch.complex(*heads.chunk(2, dim=-1)) * turns
        return torch.cat((turned.real, turned.imag), dim=-1)
