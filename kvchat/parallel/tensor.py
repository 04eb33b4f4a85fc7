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

from kvchat.backends.base import Activation, CacheShape, Matrix, Vector
from kvchat.core.plan import Plan
from kvchat.models.llama import Model
from kvchat.models.share import Columns, Share, as_slice, part

from .group import Group
from .shard import Piece, Shard, Wrapped


@dataclass
class TensorOps(Wrapped[Activation, Matrix, Vector]):
    share: Share
    quantized: bool
    group: Group
    sum_embeddings: Callable[[Tensor], Tensor]

    def embed(self, table: Matrix) -> Activation:
        return self.ops.call(self.sum_embeddings, self.ops.embed(table), self.share.whole.hidden_size)

    def attend(self, q: Activation, layer: int, window: int | None) -> Activation:
        return self._padded(self.ops.attend(q, layer, window), self.share.attention_inputs(self.quantized))

    def gated_linear(self, x: Activation, matrix: Matrix) -> Activation:
        return self._padded(self.ops.gated_linear(x, matrix), self.share.down_inputs(self.quantized))

    def _padded(self, x: Activation, columns: Columns) -> Activation:
        return self.ops.call(partial(F.pad, pad=columns.padding), x, len(columns.held)) if any(columns.padding) else x

    def linear(self, x: Activation, matrix: Matrix, residual: Activation | None = None) -> Activation:
        if residual is None:
            return self.ops.linear(x, matrix)
        own = self.ops.linear(x, matrix, None if self.group.rank else residual)  # it must count once
        return self.ops.call(self.group.sum, own, self.share.whole.hidden_size)


class TensorShard(Shard):
    def __init__(self, model: Model, group: Group, shape: CacheShape, slots: int, slabs: int) -> None:
        super().__init__(shape, slots, group)
        share, backend = Share(model.config, group.rank, group.ranks), model.backend
        self.heads, self.kv_heads = as_slice(share.heads), as_slice(share.kv_heads)
        self.has_own_heads = share.is_first_with_its_kv_heads
        self.local = backend.allocate(replace(shape, heads=len(share.kv_heads)), slots)
        self._vocabs = [part(model.config.vocab_size, group.ranks, rank) for rank in range(group.ranks)]
        quantized = backend.quantize != "none"
        self._forward = backend.capture(
            lambda ops: model.forward(TensorOps(ops, share, quantized, group, self._sum_embeddings)), self.local
        )

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        yield Piece(slice(None), range(start, stop))

    def copy(self, source: int, target: int, count: int) -> None:
        self.local.copy(source, target, count)

    def run(self, plan: Plan) -> Tensor:
        vocab = self._vocabs[self.group.rank]
        self._foreign = torch.tensor([[token not in vocab] for token in plan.tokens])
        rows = [token - vocab.start if token in vocab else 0 for token in plan.tokens]
        own = self._forward(replace(plan, tokens=rows))
        parts = self.group.gather(F.pad(own, (0, len(self._vocabs[0]) - len(vocab))))
        return torch.cat([logits[:, : len(each)] for logits, each in zip(parts, self._vocabs)] or [own], dim=1)

    def _sum_embeddings(self, x: Tensor) -> Tensor:
        return self.group.sum(x.masked_fill(self._foreign.to(x.device), 0))
