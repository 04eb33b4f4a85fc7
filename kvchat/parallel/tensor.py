"""--parallel tensor: every rank has some heads, some feed-forward columns and some of the vocabulary.

A product that reads the hidden state gives a rank its own outputs, with no exchange. The two products that write
to the hidden state see only the rank's own inputs, so their results are summed: two collectives a layer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.backends.base import Activation, Matrix, Vector
from kvchat.backends.cache import CacheGroup
from kvchat.core.plan import Plan
from kvchat.models.llama import Model
from kvchat.models.shard import Columns, Shard, as_slice, part
from kvchat_weights.arrays import as_tensor

from .cache_shard import CacheShard, Piece
from .world import World
from .wrapped import Wrapped


@dataclass
class TensorOps(Wrapped[Activation, Matrix, Vector]):
    inputs: dict[int, Columns]  # of the matrices that write to the hidden state, by their id()
    sum_embeddings: Callable[[Tensor], Tensor]

    def embed(self, table: Matrix) -> Activation:
        return self.ops.call(self.sum_embeddings, self.ops.embed(table), self.model.config.hidden_size)

    def project_out(self, x: Activation, matrix: Matrix, residual: Activation | None = None) -> Activation:
        columns = self.inputs[id(matrix)]
        if any(columns.padding):
            x = self.ops.call(partial(F.pad, pad=columns.padding), x, len(columns.held))
        # Only rank 0 adds the residual, so that the sum has it once.
        own = self.ops.linear(x, matrix, None if self.world.rank else residual)
        return self.ops.call(self.world.sum, own, self.model.config.hidden_size)


class TensorCacheShard(CacheShard):
    def __init__(self, model: Model, world: World, group: CacheGroup, slots: int, slabs: int) -> None:
        super().__init__(group, slots, world)
        shard = Shard(model.config, world.rank, world.ranks)
        first = shard.layers[min(group.layers)]  # a group's layers all have the same heads
        self.heads = as_slice(first.heads)
        self.kv_heads = as_slice(first.kv_heads)
        self.has_own_heads = first.is_first_with_its_kv_heads
        mixers = shard.config.attention_layers
        own_layers = {number: mixers[number] for number in group.layers}
        self.local = model.backend.allocate(replace(group, layers=own_layers), slots)

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        yield Piece(slice(None), range(start, stop))

    def copy(self, source: int, target: int, count: int) -> None:
        self.local.copy(source, target, count)


def capture(model: Model, world: World, caches: list[TensorCacheShard]) -> Callable[[Plan], Tensor]:
    """The function that gives rank 0 a plan's logits."""
    quantized = model.quantize != "none"
    inputs = {}
    for layer, own in zip(model.layers, Shard(model.config, world.rank, world.ranks).layers):
        assert layer.mlp, "experts are not split"
        inputs[id(layer.mixer_out)] = own.attention_inputs(quantized)
        inputs[id(layer.mlp.down)] = own.down_inputs(quantized)
    vocabs = [part(model.config.vocab_size, world.ranks, rank) for rank in range(world.ranks)]
    vocab = vocabs[world.rank]
    is_foreign = torch.empty(0)  # for each token of the running pass

    def sum_embeddings(x: Tensor) -> Tensor:
        return world.sum(x.masked_fill(is_foreign.to(x.device), 0))

    local = [cache.local for cache in caches]
    forward = model.backend.capture(lambda ops: TensorOps(ops, model, world, inputs, sum_embeddings).forward(), local)

    def run(plan: Plan) -> Tensor:
        nonlocal is_foreign
        is_foreign = torch.tensor([[token not in vocab] for token in plan.tokens])
        rows = [token - vocab.start if token in vocab else 0 for token in plan.tokens]
        own = as_tensor(forward(replace(plan, tokens=rows)))
        parts = world.gather(F.pad(own, (0, len(vocabs[0]) - len(vocab))))
        return torch.cat([logits[:, : len(each)] for logits, each in zip(parts, vocabs)] or [own], dim=1)

    return run
