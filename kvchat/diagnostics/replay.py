"""A text that was evicted from, in plain torch: with no pages, no moved rows and no second rotation.

Every key is kept as it was before RoPE. Each stretch between two evictions attends to those that the strategy says it
kept, at the positions that it gave them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kvchat.backends.attention import softmax_with
from kvchat.backends.cache import CacheGroup
from kvchat.backends.torch_cache import TorchCache
from kvchat.backends.torch_ops import Inputs, TorchOps
from kvchat.cache.survivors import Survivors
from kvchat.models.llama import Model

History = tuple[CacheGroup, list[Survivors]]  # a group, and what each of its evictions left


def replay(model: Model, tokens: list[int], histories: list[History]) -> Tensor:
    """[tokens, vocab]. The model is in plain torch, on the CPU."""
    return model.forward(Replay(model, tokens, histories))


class WholeTextOps(TorchOps):
    """One pass over a text, which leaves attention to a subclass."""

    def __init__(self, tokens: list[int], groups: list[CacheGroup]) -> None:
        places = list(range(len(tokens)))
        indices = torch.tensor([tokens, places] + [places] * len(groups))
        plain = [replace(group, dtype="f32", row_format=None) for group in groups]
        caches = [TorchCache(group, len(tokens), torch.device("cpu")) for group in plain]
        super().__init__(Inputs(indices, None, {}), caches, torch.float32)

    def heads(self, q: Tensor, layer: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries as [KV heads, query heads of each, tokens, dim]; keys and values as [KV heads, tokens, dim]."""
        cache, _ = self.storage(layer)
        keys, values = cache.data[:, : len(q)].transpose(1, 2)
        return q.view(len(q), len(keys), -1, keys.shape[2]).permute(1, 2, 0, 3), keys, values


class Head(NamedTuple):
    """One KV head over the whole text, before RoPE."""

    queries: Tensor  # [query heads, tokens, dim]
    keys: Tensor  # [tokens, dim]
    values: Tensor
    weights: Tensor  # [query heads, tokens, tokens]


class Replay(WholeTextOps):
    def __init__(
        self, model: Model, tokens: list[int], histories: list[History], trial: Sequence[int] = (), gap: int = 0
    ) -> None:
        super().__init__([*tokens, *trial], [group for group, _ in histories])
        self._gaps = torch.tensor([0] * len(tokens) + [gap] * len(trial))
        self.seen: dict[int, list[Head]] = {}  # by layer
        self._model = model
        self._histories = histories

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor | None, layer: int, norms: Sequence[Tensor], eps: float
    ) -> Tensor:
        return super().rotate_and_store(qkv, None, layer, norms, eps)

    def attend(self, q: Tensor, layer: int, sinks: Tensor | None = None) -> Tensor:
        number, within, window = self.places[layer]
        group, evictions = self._histories[number]
        queries, keys, values = self.heads(q, layer)
        weights = torch.zeros(*queries.shape[:3], len(q))
        starts = [Survivors.none(len(group.layers) * group.kv_heads), *evictions]
        for survivors, stop in zip(starts, [*(each.length for each in evictions), len(q)]):
            held = survivors.extended_to(stop)
            new = slice(survivors.length, stop)
            for head in range(group.kv_heads):
                own = held.of_head(within * group.kv_heads + head)
                indices = torch.tensor(held.indices[own]).long()
                positions = torch.tensor(held.positions[own]) + self._gaps[indices]
                query_positions = positions[indices >= survivors.length]
                asking = self.rotated(queries[head, :, new], query_positions, layer)
                scores = asking @ self.rotated(keys[head, indices], positions, layer).T * group.head_dim**-0.5
                ages = query_positions[:, None] - positions
                is_hidden = (ages < 0) | (ages >= (window or torch.inf))
                own_sinks = None if sinks is None else sinks.view(len(keys), -1, 1)[head].expand(scores.shape[:2])
                weights[head, :, new][..., indices] = softmax_with(own_sinks, scores.masked_fill(is_hidden, -torch.inf))
        self.seen[layer] = list(map(Head, queries, keys, values, weights))
        return (weights @ values[:, None]).permute(2, 0, 1, 3).flatten(1)

    def rotated(self, heads: Tensor, positions: Tensor, layer: int) -> Tensor:
        rope = self._model.config.attention_layers[layer].rope
        if rope is None:
            return heads
        frequencies = self._model.frequencies[rope, heads.shape[-1]]
        turns = torch.exp(1j * positions[..., None] * frequencies) * torch.where(frequencies == 0, 1, rope.amplitude)
        turned = torch.complex(*heads.chunk(2, dim=-1)) * turns
        return torch.cat((turned.real, turned.imag), dim=-1)
