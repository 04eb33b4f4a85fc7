"""Measures what each matrix reads, in one exact pass over a short text.

It is llama.py's own pass, in plain torch. Each matrix is read when its turn comes and then dropped,
so the exact model is never in memory.
"""

from collections.abc import Callable
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvchat.backends.base import ExpertWeights, cache_groups
from kvchat.backends.reference import TorchBackend
from kvchat.backends.torch_cache import TorchCache
from kvchat.backends.torch_ops import Inputs, TorchOps
from kvchat.core.plan import whole_text_plan
from kvchat.models.assemble import Slice, assemble
from kvchat.text.load_tokenizer import tokenizer_of
from kvchat_weights import Checkpoint
from kvchat_weights.config import ExpertsSpec

MAX_TOKENS = 1024
_ROWS_AT_A_TIME = 1024  # of a matrix, in float32
_EVEN_TOKENS = 32  # with equal inputs, which each expert is taken to have had too. A few real ones would mislead

# Is given the names of the matrices that read one input, and that input's mean square for each column.
Observer = Callable[[list[str], Tensor], None]


def calibration_tokens(checkpoint: Checkpoint) -> list[int]:
    text = resources.files(__package__).joinpath("calibration.txt").read_text(encoding="utf-8")
    tokens = tokenizer_of(checkpoint).encode_raw(text)
    known = [token for token in tokens if token < checkpoint.config.vocab_size]
    return known[: min(MAX_TOKENS, checkpoint.config.max_context)] or [0]


def _squares(x: Tensor) -> Tensor:
    return x.square().nan_to_num_(0, 0)


class _MeasuringOps(TorchOps):
    """A matrix is only the list of its slices."""

    def __init__(self, inputs: Inputs, caches: list[TorchCache], checkpoint: Checkpoint, observe: Observer) -> None:
        super().__init__(inputs, caches, torch.float32)
        self._tensors = checkpoint.tensors
        self._observe = observe

    def embed(self, table: Any) -> Tensor:
        return self._tensors.read(table[0].weight)[self.tokens].float()

    def linear(self, x: Tensor, matrix: Any, residual: Tensor | None = None) -> Tensor:
        if not matrix[0].experts:
            self._observe([part.weight for part in matrix], _squares(x).mean(0))
        if not matrix[0].is_in_a_layer:
            return x[:0]  # nothing reads the logits
        product = torch.cat([self._product(x, part) for part in matrix], dim=1)
        return product if residual is None else residual + product

    def experts(
        self,
        x: Tensor,
        scores: Tensor,
        weights: ExpertWeights[Any, Tensor],
        spec: ExpertsSpec,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Gates and ups are balanced for all tokens, and a down projection for its own, which may be none."""
        self._observe([part.weight for part in weights.gate_up], _squares(x).mean(0))
        self._down_powers = {part.weight: torch.ones(spec.size) for part in weights.down}
        total = super().experts(x, scores, weights, spec, residual)
        for name, power in self._down_powers.items():
            self._observe([name], power)
        return total

    def expert(self, x: Tensor, gate_up: Any, down: Any, expert: int, spec: ExpertsSpec) -> Tensor:
        inner = self.gated_linear(x, gate_up[expert :: spec.experts], spec.activation)
        sums = _squares(inner).sum(0)
        self._down_powers[down[expert].weight] = sums + sums.median() * _EVEN_TOKENS / len(x)
        return self.linear(inner, [down[expert]])

    def _product(self, x: Tensor, part: Slice) -> Tensor:
        pieces = self._tensors.read(part.weight).split(_ROWS_AT_A_TIME)
        product = torch.cat([F.linear(x, rows.float()) for rows in pieces], dim=1)
        if part.bias in self._tensors:
            product += self._tensors.read(part.bias)
        return product


def calibrate(checkpoint: Checkpoint, tokens: list[int], observe: Observer) -> None:
    """Calls `observe` for each product of the forward pass, in order."""
    backend = TorchBackend(torch.device("cpu"), torch.get_num_threads())
    slices: Callable[[list[Slice]], Any] = list
    model = assemble(checkpoint.at_context(len(tokens)), backend, slices)
    groups = cache_groups(model.config, backend, "f32")
    caches = [backend.allocate(group, len(tokens)) for group in groups]
    for cache in caches:  # each layer overwrites the last, so only one takes memory, unless later ones read it
        is_shared = [model.config.readers_of(number) > 1 for number in cache.group.layers]
        spare = cache.layers[is_shared.index(False)] if not all(is_shared) else cache.layers[0]
        cache.layers = [own if shared else spare for own, shared in zip(cache.layers, is_shared)]
    plan = whole_text_plan([group.windows for group in groups], tokens, len(tokens), model.allocate_states())
    model.forward(_MeasuringOps(backend.inputs(model.with_table_rows(plan), caches), caches, checkpoint, observe))
