"""The one forward pass, for every family, strategy and back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from kvchat.backends.base import Activation, Backend, Matrix, Ops, Vector, cache_shape
from kvchat.backends.cache import Cache
from kvchat.core.plan import Plan
from kvchat_weights import Config
from kvchat_weights.arrays import Array

from .lock import ModelLock


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    attention_norm: Vector
    qkv: Matrix
    qk_norms: tuple[Vector, Vector] | None
    attention_out: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Llama(Generic[Matrix, Vector]):
    config: Config
    backend: Backend[Matrix, Vector, Any]
    embedding: Matrix
    frequencies: Vector
    layers: list[Layer[Matrix, Vector]]
    final_norm: Vector
    head: Matrix
    quantize: str  # "none", "q8" or "q4"
    lock: ModelLock = field(default_factory=ModelLock)

    def forward(self, ops: Ops[Activation, Matrix, Vector]) -> Activation:
        config = self.config
        eps = config.norm_eps
        x = ops.embed(self.embedding)  # [tokens, hidden]
        angles = ops.angles(self.frequencies, config.rope.amplitude)  # [tokens, head_dim]
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm, eps), layer.qkv)
            q = ops.rotate_and_store(qkv, angles if config.rotates[index] else None, index, layer.qk_norms, eps)
            attended = ops.attend(q, index, config.windows[index])  # [tokens, heads * head_dim]
            if index == config.layers - 1:  # the cache is complete, so only the wanted tokens go on
                x = ops.select_outputs(x)
                attended = ops.select_outputs(attended)
            x = ops.project_out(attended, layer.attention_out, residual=x)
            inner = ops.gated_linear(ops.norm(x, layer.mlp_norm, eps), layer.gate_up)  # [tokens, intermediate]
            x = ops.project_out(inner, layer.down, residual=x)
        return ops.linear(ops.norm(x, self.final_norm, eps), self.head)  # [outputs, vocab]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """A plan needs one view for each."""
        return tuple(dict.fromkeys(self.config.windows))

    def with_cache(self, slots: int, kv_dtype: str, sequences: int = 1) -> tuple[Cache, Callable[[Plan], Array]]:
        """A new, zeroed cache for that many sequences, and the function from a plan to its logits."""
        cache = self.backend.allocate(cache_shape(self.config, self.backend, kv_dtype), slots)
        return cache, self.backend.capture(self.forward, cache)

    def room_for_cache(self) -> float:
        """In bytes."""
        return max(self.backend.free_memory() - self.backend.working_memory(self.config), 0)


Model = Llama[Any, Any]
