"""The one forward pass, for every family, strategy and back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

from kvchat.backends.base import Activation, Backend, Matrix, Ops, Vector
from kvchat.backends.cache import Cache, CacheGroup
from kvchat.backends.encoded_cache import EncodedCache
from kvchat.backends.routing import capture
from kvchat.core.plan import Plan
from kvchat.core.states import JOURNAL, States, state_places
from kvchat_weights import Config
from kvchat_weights.arrays import Array
from kvchat_weights.config import NO_GAIN, Gain
from kvchat_weights.rope import Rope

from .layers import Convolution, DeltaNet, Layer, Mixer
from .lock import ModelLock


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

        def gated(x: Activation, normed: Activation, gate: Matrix | None) -> Activation:
            return x if gate is None else ops.sigmoid_gate(x, ops.linear(normed, gate))

        def mix(normed: Activation, mixer: Mixer[Matrix, Vector], index: int) -> Activation:
            if isinstance(mixer, DeltaNet):
                projected = ops.linear(normed, mixer.projection)
                return ops.delta_net(projected, mixer.weights, mixer.spec, mixer.place, config.norm_eps)
            if isinstance(mixer, Convolution):
                return ops.short_convolution(ops.linear(normed, mixer.projection), mixer.taps, mixer.spec, mixer.place)
            own_angles = angles[mixer.spec.rope, mixer.spec.head_dim] if mixer.spec.rope else None
            q = ops.rotate_and_store(ops.linear(normed, mixer.qkv), own_angles, index, mixer.qk_norms, config.norm_eps)
            return gated(ops.attend(scaled(q, config.query_gain), index), normed, mixer.gate)

        def add_mlp(x: Activation, layer: Layer[Matrix, Vector], activation: str) -> Activation:
            normed = ops.norm(x, layer.mlp_norm, eps)
            if mlp := layer.mlp:  # it reads x before the experts add to that, which they may do in place
                inner = gated(ops.gated_linear(normed, mlp.gate_up, activation), normed, mlp.gate)
            if experts := layer.experts:
                x = ops.experts(normed, experts.router, experts.gate_up, experts.down, experts.spec, x, experts.bias)
            return add_block(x, inner, mlp.down, layer.mlp_out_norm) if mlp else x

        x = scaled(ops.embed(self.embedding), Gain(config.embedding_scale / config.residual_scale))  # [tokens, hidden]
        angles = {(rope, dim): ops.angles(each, rope.amplitude) for (rope, dim), each in self.frequencies.items()}
        for index, (layer, spec) in enumerate(zip(self.layers, config.layers)):
            mixed = mix(ops.norm(x, layer.mixer_norm, eps), layer.mixer, index)
            if index == len(self.layers) - 1:  # the cache is complete, so only the wanted tokens go on
                x = ops.select_outputs(x)
                mixed = ops.select_outputs(mixed)
            x = add_block(x, mixed, layer.mixer_out, layer.mixer_out_norm)
            x = add_mlp(x, layer, spec.mlp.activation)
        logits = ops.linear(ops.norm(x, self.final_norm, eps), self.head)  # [outputs, vocab]
        return ops.cap(logits, config.logit_cap) if config.logit_cap else logits

    def allocate(self, group: CacheGroup, slots: int, sequences: int = 1) -> Cache:
        """A new, zeroed cache for that many sequences."""
        cache: Cache = EncodedCache(group, slots) if group.row_format else self.backend.allocate(group, slots)
        return cache

    def allocate_states(self, rows: int = 1, seats: int = 1) -> States | None:
        """Zeros. None if no layer is recurrent."""
        places, end = state_places(self.config)
        zeros = self.backend.zeros
        return States(zeros(rows, end.state), zeros(seats, JOURNAL, end.inputs)) if places else None

    def capture(self, caches: Sequence[Cache]) -> Callable[[Plan], Array]:
        """The function from a plan to its logits. Each attention layer is in one of the caches."""
        return capture(self.backend, self.forward, caches)

    def room_for_cache(self) -> float:
        """In bytes."""
        return max(self.backend.free_memory() - self.backend.working_memory(self.config), 0)


Model = Llama[Any, Any]
