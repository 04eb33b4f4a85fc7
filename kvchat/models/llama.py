"""The one forward pass, for every family, strategy and back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from kvchat.backends.base import Activation, Backend, Matrix, Ops, Vector
from kvchat.backends.cache import Cache, CacheGroup
from kvchat.backends.encoded_cache import EncodedCache
from kvchat.backends.routing import capture
from kvchat.core.plan import Plan
from kvchat_weights import Config
from kvchat_weights.arrays import Array
from kvchat_weights.config import NO_GAIN, DenseSpec, ExpertsSpec, Gain
from kvchat_weights.rope import Rope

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
    attention_out_norm: Vector | None
    mlp_out_norm: Vector | None
    router: Matrix | None  # with one, gate_up and down are those of all experts


@dataclass(frozen=True)
class Llama(Generic[Matrix, Vector]):
    config: Config
    backend: Backend[Matrix, Vector, Any]
    embedding: Matrix
    frequencies: dict[tuple[Rope, int], Vector]  # by RoPE and head size
    layers: list[Layer[Matrix, Vector]]
    final_norm: Vector  # with the logits' scale in it
    head: Matrix
    quantize: str  # "none", "q8", "q4", or "gguf" for a file's own blocks
    lock: ModelLock = field(default_factory=ModelLock)

    def forward(self, ops: Ops[Activation, Matrix, Vector]) -> Activation:
        config = self.config
        # x is kept divided by residual_scale, so blocks add to it unscaled. Norms cancel that factor, except in eps.
        eps = config.norm_eps / config.residual_scale**2

        def scaled(x: Activation, gain: Gain) -> Activation:
            return x if gain == NO_GAIN else ops.scale(x, gain)

        def add_block(x: Activation, inner: Activation, matrix: Matrix, norm: Vector | None) -> Activation:
            if norm is None:
                return ops.project_out(inner, matrix, residual=x)
            return ops.add_norm(ops.project_out(inner, matrix), norm, config.norm_eps, residual=x)

        def add_mlp(x: Activation, layer: Layer[Matrix, Vector], spec: DenseSpec | ExpertsSpec) -> Activation:
            normed = ops.norm(x, layer.mlp_norm, eps)
            if isinstance(spec, ExpertsSpec) and layer.router is not None:
                return ops.experts(normed, layer.router, layer.gate_up, layer.down, spec, residual=x)
            inner = ops.gated_linear(normed, layer.gate_up, spec.activation)
            return add_block(x, inner, layer.down, layer.mlp_out_norm)

        x = scaled(ops.embed(self.embedding), Gain(config.embedding_scale / config.residual_scale))  # [tokens, hidden]
        angles = {(rope, dim): ops.angles(each, rope.amplitude) for (rope, dim), each in self.frequencies.items()}
        for index, (layer, spec) in enumerate(zip(self.layers, config.layers)):
            own_angles = angles[spec.mixer.rope, spec.mixer.head_dim] if spec.mixer.rope else None
            qkv = ops.linear(ops.norm(x, layer.attention_norm, eps), layer.qkv)
            q = ops.rotate_and_store(qkv, own_angles, index, layer.qk_norms, config.norm_eps)
            attended = ops.attend(scaled(q, config.query_gain), index)  # [tokens, heads * dim]
            if index == len(self.layers) - 1:  # the cache is complete, so only the wanted tokens go on
                x = ops.select_outputs(x)
                attended = ops.select_outputs(attended)
            x = add_block(x, attended, layer.attention_out, layer.attention_out_norm)
            x = add_mlp(x, layer, spec.mlp)
        logits = ops.linear(ops.norm(x, self.final_norm, eps), self.head)  # [outputs, vocab]
        return ops.cap(logits, config.logit_cap) if config.logit_cap else logits

    def allocate(self, group: CacheGroup, slots: int, sequences: int = 1) -> Cache:
        """A new, zeroed cache for that many sequences."""
        cache: Cache = EncodedCache(group, slots) if group.row_format else self.backend.allocate(group, slots)
        return cache

    def capture(self, caches: Sequence[Cache]) -> Callable[[Plan], Array]:
        """The function from a plan to its logits. Each layer is in one of the caches."""
        return capture(self.backend, self.forward, caches)

    def room_for_cache(self) -> float:
        """In bytes."""
        return max(self.backend.free_memory() - self.backend.working_memory(self.config), 0)


Model = Llama[Any, Any]
