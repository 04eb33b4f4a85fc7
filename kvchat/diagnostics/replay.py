"""Logits for a text that was evicted from, with no gather and no second rotation.

Every key is kept as it was before RoPE. Each stretch between two evictions attends to those that the strategy says it
kept, at the positions that it gave them.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.backends.cache import CacheGroup
from kvchat.backends.reference import Inputs, TorchOps
from kvchat.backends.torch_cache import TorchCache
from kvchat.cache.survivors import Survivors
from kvchat.models.llama import Model

History = tuple[CacheGroup, list[Survivors]]  # a group, and what each of its evictions left


def replay(model: Model, tokens: list[int], histories: list[History]) -> Tensor:
    """[tokens, vocab]. The model is in plain torch, on the CPU."""
    return model.forward(_ReplayOps(model, tokens, histories))


class _ReplayOps(TorchOps):
    def __init__(self, model: Model, tokens: list[int], histories: list[History]) -> None:
        places = list(range(len(tokens)))
        indices = torch.tensor([tokens, places] + [places] * len(histories))
        caches = [TorchCache(replace(group, dtype="f32"), len(tokens), torch.device("cpu")) for group, _ in histories]
        super().__init__(Inputs(indices, None, {}), caches, torch.float32)
        self._model = model
        self._histories = histories

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: tuple[Tensor, Tensor] | None, eps: float
    ) -> Tensor:
        return super().rotate_and_store(qkv, None, layer, norms, eps)

    def attend(self, q: Tensor, layer: int) -> Tensor:
        number, within, window = self.places[layer]
        group, evictions = self._histories[number]
        starts = [Survivors.none(len(group.layers), group.kv_heads), *evictions]
        stops = [each.length for each in evictions] + [len(q)]
        queries = q.view(len(q), group.kv_heads, -1, group.head_dim).permute(1, 2, 0, 3)
        cache, _ = self.storage(layer)
        keys, values = cache.data.transpose(1, 2)[:, :, None]  # [KV heads, 1, tokens, head_dim]
        attended = []
        for survivors, stop in zip(starts, stops):
            held = survivors.extended_to(stop)
            indices = torch.tensor(held.indices[within])[:, None, :, None]
            key_positions = torch.tensor(held.positions[within])[:, None]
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
        rope = self._model.config.layers[layer].mixer.rope
        if rope is None:
            return heads
        frequencies = self._model.frequencies[rope, heads.shape[-1]]
        turns = torch.exp(1j * positions[..., None] * frequencies) * torch.where(frequencies == 0, 1, rope.amplitude)
        turned = torch.complex(*heads.chunk(2, dim=-1)) * turns
        return torch.cat((turned.real, turned.imag), dim=-1)
