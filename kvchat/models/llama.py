"""The one forward pass, for every family, strategy and back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from kvchat.backends.base import Activation, Backend, Matrix, Ops, Vector
from kvchat.backends.cache import Cache, CacheGroup
from kvchat.backends.encoded_cache import EncodedCache
from kvchat.backends.routing import capture
from kvchat.core.plan import Plan
from kvchat.core.states import JOURNAL, States, state_places
from kvchat_weights import Config
from kvchat_weights.arrays import Array, Numpy
from kvchat_weights.config import NO_GAIN, Gain
from kvchat_weights.rope import Rope

from .layers import Attention, Convolution, DeltaNet, Layer, LayerInput, Mixer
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
    look_up: Callable[[list[int]], Numpy] | None  # tokens' rows of the table for the layers' inputs
    lock: ModelLock = field(default_factory=ModelLock)

    def forward(self, ops: Ops[Activation, Matrix, Vector]) -> Activation:
        config = self.config
        blocks = Blocks(ops, config, self.frequencies, ops.embed(self.embedding))
        x = blocks.scaled(blocks.embedded, Gain(config.embedding_scale / config.residual_scale))  # [tokens, hidden]
        last_to_store = max(config.attention_layers | config.recurrent_layers)
        for index, layer in enumerate(self.layers):
            mixed = blocks.mix(blocks.norm(x, layer.mixer_norm), layer.mixer, index)
            if index == last_to_store:  # the cache is complete, so only the wanted tokens go on
                x = ops.select_outputs(x)
                mixed = ops.select_outputs(mixed)
                blocks.has_selected = True
            x = blocks.add(x, mixed, layer.mixer_out, layer.mixer_out_norm)
            x = blocks.add_mlp(x, layer)
            if layer.input:
                x = blocks.add_input(x, layer.input)
            x = blocks.scaled(x, layer.gain)
        logits = ops.linear(blocks.norm(x, self.final_norm), self.head)  # [outputs, vocab]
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
        run = capture(self.backend, self.forward, caches)
        return lambda plan: run(self.with_table_rows(plan))

    def with_table_rows(self, plan: Plan) -> Plan:
        if not self.look_up:
            return plan
        pending = [] if plan.pending is None else plan.pending.long().tolist()  # the table is on the host
        return replace(plan, looked_up=self.look_up(pending + plan.tokens[len(pending) :]))

    def room_for_cache(self) -> float:
        """In bytes."""
        return max(self.backend.free_memory() - self.backend.working_memory(self.config), 0)


class Blocks(Generic[Activation, Matrix, Vector]):
    """The parts of a layer, in one pass."""

    def __init__(
        self,
        ops: Ops[Activation, Matrix, Vector],
        config: Config,
        frequencies: dict[tuple[Rope, int], Vector],
        embedded: Activation,
    ) -> None:
        self.ops = ops
        self.config = config
        self.eps = config.norm_eps
        self.embedded = embedded
        self.angles = {(rope, dim): ops.angles(each, rope.amplitude) for (rope, dim), each in frequencies.items()}
        self.has_selected = False  # from then on x has only the outputs' rows

    def rows_of(self, by_token: Activation) -> Activation:
        return self.ops.select_outputs(by_token) if self.has_selected else by_token

    def scaled(self, x: Activation, gain: Gain) -> Activation:
        return x if gain == NO_GAIN else self.ops.scale(x, gain)

    def norm(self, x: Activation, weight: Vector) -> Activation:
        """x is kept divided by residual_scale, so blocks add to it unscaled. Norms cancel that, except in eps."""
        return self.ops.norm(x, weight, self.eps / self.config.residual_scale**2)

    def gated(self, x: Activation, normed: Activation, gate: Matrix | None) -> Activation:
        return x if gate is None else self.ops.gate(x, self.ops.linear(normed, gate))

    def add(self, x: Activation, inner: Activation, matrix: Matrix, norm: Vector | None) -> Activation:
        if norm is None:
            return self.ops.project_out(inner, matrix, residual=x)
        return self.ops.add_norm(self.ops.project_out(inner, matrix), norm, self.eps, residual=x)

    def mix(self, normed: Activation, mixer: Mixer[Matrix, Vector], index: int) -> Activation:
        ops = self.ops
        if isinstance(mixer, Attention):
            angles = self.angles[mixer.spec.rope, mixer.spec.head_dim] if mixer.spec.rope else None
            q = ops.rotate_and_store(ops.linear(normed, mixer.qkv), angles, index, mixer.norms, self.eps)
            attended = ops.attend(self.scaled(q, self.config.query_gain), index, mixer.sinks)
            return self.gated(attended, normed, mixer.gate)
        if isinstance(mixer, DeltaNet):
            return ops.delta_net(ops.linear(normed, mixer.projection), mixer.weights, mixer.spec, mixer.place, self.eps)
        if isinstance(mixer, Convolution):
            return ops.short_convolution(ops.linear(normed, mixer.projection), mixer.taps, mixer.spec, mixer.place)
        spec = mixer.spec.attention
        assert spec.rope
        angles = self.rows_of(self.angles[spec.rope, spec.head_dim])
        q = ops.rotate(ops.linear(normed, mixer.query), angles, mixer.norm, self.eps)
        return ops.attend_outputs(q, mixer.spec.kv_from)

    def add_mlp(self, x: Activation, layer: Layer[Matrix, Vector]) -> Activation:
        ops = self.ops
        normed = self.norm(x, layer.mlp_norm)
        if mlp := layer.mlp:  # it reads x before the experts add to that, which they may do in place
            inner = self.gated(ops.gated_linear(normed, mlp.gate_up, mlp.activation), normed, mlp.gate)
        if (experts := layer.experts) and (norms := experts.norms):
            assert mlp and layer.mlp_out_norm is not None
            scores = ops.linear(self.norm(x, norms.router), experts.router)
            mixed = ops.experts(self.norm(x, norms.experts_in), scores, experts.weights, experts.spec)
            both = self.add(self.norm(mixed, norms.experts_out), inner, mlp.down, norms.mlp_out)
            return ops.add_norm(both, layer.mlp_out_norm, self.eps, residual=x)
        if experts:
            x = ops.experts(normed, ops.linear(normed, experts.router), experts.weights, experts.spec, residual=x)
        return self.add(x, inner, mlp.down, layer.mlp_out_norm) if mlp else x

    def add_input(self, x: Activation, own: LayerInput[Matrix, Vector]) -> Activation:
        ops = self.ops
        projected = ops.linear(self.rows_of(self.embedded), own.projection)
        looked_up = self.rows_of(ops.looked_up(own.columns.start, own.columns.stop))
        both = ops.add_norm(projected, own.norm, self.eps, residual=looked_up)
        return self.add(x, ops.gate(both, ops.linear(x, own.gate), own.activation), own.out, own.out_norm)


Model = Llama[Any, Any]
