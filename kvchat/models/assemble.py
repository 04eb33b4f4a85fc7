"""Says which of a checkpoint's tensors make each part of the model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kvchat.backends.base import Backend, DeltaWeights, ExpertWeights, Matrix, Vector
from kvchat.core.states import StatePlace, state_places
from kvchat_weights import Checkpoint
from kvchat_weights.config import NO_GAIN, AttentionSpec, ConvolutionSpec, DeltaSpec, ExpertsSpec, Gain, SharedKvSpec
from kvchat_weights.shapes import EMBEDDING, HEAD, LAYER_INPUTS, ROUTER, SHARED_EXPERT, expected_shapes, mlp_names

from .layers import (
    Attention,
    Convolution,
    DeltaNet,
    Experts,
    Layer,
    LayerInput,
    Mixer,
    Mlp,
    NormsApart,
    SharedKvAttention,
)
from .llama import Llama
from .shard import LayerShard, Shard, as_slice, scaled

_EACH_OF_TWO = math.sqrt(0.5)  # the weight of either part of a layer's input


class Slice(NamedTuple):
    """What one rank holds of a matrix."""

    name: str
    rows: range
    columns: range
    is_summed: bool = False  # over ranks, each of which has some of its inputs
    experts: int = 0  # of its layer, if it belongs to one of them

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def bias(self) -> str:
        return f"{self.name}.bias"

    @property
    def is_in_a_layer(self) -> bool:
        return ".layers." in self.name


def assemble(
    checkpoint: Checkpoint,
    backend: Backend[Matrix, Vector, Any],
    make_matrix: Callable[[list[Slice]], Matrix],
    shard: Shard | None = None,
    quantize: str = "none",
) -> Llama[Matrix, Vector]:
    """`make_matrix` is given the slices that read one input, or the down projections of a layer's experts."""
    config = checkpoint.config
    tensors = checkpoint.tensors
    shapes = expected_shapes(config)
    places, _ = state_places(config)
    backend.expect(config)
    shard = shard or Shard(config)
    quantized = quantize != "none"
    hidden = range(config.hidden_size)

    def numbers(name: str, scale: float = 1) -> Vector:
        return backend.pack_vector(tensors.floats(name) * scale)

    def vector(name: str, scale: float = 1) -> Vector:
        return numbers(f"{name}.weight", scale)

    def from_hidden(outputs: dict[str, range], experts: int = 0) -> Matrix:
        return make_matrix([Slice(name, rows, hidden, experts=experts) for name, rows in outputs.items()])

    def to_hidden(names: list[str], inputs: range, experts: int = 0) -> Matrix:
        return make_matrix([Slice(name, hidden, inputs, is_summed=True, experts=experts) for name in names])

    def whole(*names: str) -> Matrix:
        return from_hidden({name: range(shapes[f"{name}.weight"][0]) for name in names})

    def taps(name: str) -> Vector:
        return backend.pack_vector(tensors.floats(f"{name}.conv1d.weight").T.flatten())

    def query_norm(name: str, spec: AttentionSpec) -> Vector:
        return vector(f"{name}.q_norm", math.sqrt(spec.head_dim) if spec.is_unscaled else 1)  # attention divides by it

    def attention(name: str, own: LayerShard) -> Attention[Matrix, Vector]:
        spec = own.attention
        queries = scaled(own.heads, spec.head_dim)
        keys = scaled(own.kv_heads, spec.head_dim)
        norms = [query_norm(name, spec), vector(f"{name}.k_norm")] if config.qk_norm else []
        if spec.norms_values:
            norms.append(backend.pack_vector(np.ones(spec.head_dim, dtype=np.float32)))
        return Attention(
            spec,
            qkv=from_hidden({f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}),
            norms=tuple(norms),
            gate=from_hidden({f"{name}.gate_proj": queries}) if spec.is_gated else None,
            sinks=numbers(f"{name}.sinks") if spec.has_sinks else None,
        )

    def delta_net(name: str, spec: DeltaSpec, place: StatePlace) -> DeltaNet[Matrix, Vector]:
        rates = backend.pack_vector(tensors.decay_rates(f"{name}.A_log"))
        biases = numbers(f"{name}.dt_bias")
        projection = whole(*(f"{name}.in_proj_{part}" for part in ("qkv", "b", "a", "z")))
        return DeltaNet(spec, place, projection, DeltaWeights(taps(name), rates, biases, vector(f"{name}.norm")))

    def mixer(name: str, own: LayerShard, index: int) -> tuple[Mixer[Matrix, Vector], Matrix]:
        """With its last projection."""
        match spec := own.whole.mixer:
            case DeltaSpec():
                name += ".linear_attn"
                return delta_net(name, spec, places[index]), to_hidden([f"{name}.out_proj"], range(spec.value_size))
            case ConvolutionSpec():
                convolution = Convolution(spec, places[index], whole(f"{name}.conv.in_proj"), taps(f"{name}.conv"))
                return convolution, to_hidden([f"{name}.conv.out_proj"], range(spec.channels))
            case SharedKvSpec():
                name += ".self_attn"
                shared = SharedKvAttention(spec, whole(f"{name}.q_proj"), query_norm(name, spec.attention))
                return shared, to_hidden([f"{name}.o_proj"], range(spec.attention.heads * spec.attention.head_dim))
        name += ".self_attn"
        return attention(name, own), to_hidden([f"{name}.o_proj"], own.attention_inputs(quantized).held)

    def mlps(names: list[str], inner: range, inputs: range, experts: int = 0) -> tuple[Matrix, Matrix]:
        gate_up = from_hidden({f"{name}.{half}_proj": inner for half in ("gate", "up") for name in names}, experts)
        return gate_up, to_hidden([f"{name}.down_proj" for name in names], inputs, experts)

    def mlp(name: str, own: LayerShard) -> Mlp[Matrix] | None:
        spec = own.whole.mlp
        if not isinstance(spec, ExpertsSpec):
            return Mlp(*mlps([f"{name}.mlp"], own.inner, own.down_inputs(quantized).held), spec.activation)
        if not (inner := range(spec.shared_size)):
            return None
        name += f".{SHARED_EXPERT}"
        return Mlp(
            *mlps([name], inner, inner), spec.activation, None if spec.is_normed_apart else whole(f"{name}_gate")
        )

    def experts(name: str, spec: ExpertsSpec) -> Experts[Matrix, Vector]:
        inner = range(spec.size)
        weights = ExpertWeights(
            *mlps([f"{name}.{each}" for each in mlp_names(spec)], inner, inner, spec.experts),
            bias=numbers(f"{name}.mlp.expert_bias") if spec.has_bias else None,
            scales=numbers(f"{name}.mlp.expert_scales") if spec.is_normed_apart else None,
        )
        return Experts(spec, whole(f"{name}.{ROUTER}"), weights, norms_apart(name) if spec.is_normed_apart else None)

    def norms_apart(name: str) -> NormsApart[Vector]:
        return NormsApart(
            router=numbers(f"{name}.mlp.router_scale", config.hidden_size**-0.5),
            experts_in=vector(f"{name}.pre_feedforward_layernorm_2"),
            experts_out=vector(f"{name}.post_feedforward_layernorm_2"),
            mlp_out=vector(f"{name}.post_feedforward_layernorm_1"),
        )

    def layer_input(name: str, index: int) -> LayerInput[Matrix, Vector]:
        size = config.layer_input_size
        return LayerInput(
            columns=range(index * size, (index + 1) * size),
            projection=whole(f"{name}.per_layer_model_projection"),
            norm=vector("model.per_layer_projection_norm", _EACH_OF_TWO),
            gate=whole(f"{name}.per_layer_input_gate"),
            activation=config.layers[index].mlp.activation,
            out=to_hidden([f"{name}.per_layer_projection"], range(size)),
            out_norm=vector(f"{name}.post_per_layer_input_norm"),
        )

    def layer(index: int, own: LayerShard) -> Layer[Matrix, Vector]:
        name = f"model.layers.{index}"
        return Layer(
            vector(f"{name}.input_layernorm"),
            *mixer(name, own, index),
            mixer_out_norm=vector(f"{name}.attention_out_norm") if config.out_norms else None,
            mlp_norm=vector(f"{name}.post_attention_layernorm"),
            mlp=mlp(name, own),
            experts=experts(name, own.whole.mlp) if isinstance(own.whole.mlp, ExpertsSpec) else None,
            mlp_out_norm=vector(f"{name}.mlp_out_norm") if config.out_norms else None,
            input=layer_input(name, index) if config.layer_input_size else None,
            gain=Gain(tensors.floats(f"{name}.layer_scalar").item()) if config.scales_layers else NO_GAIN,
        )

    # The largest matrices go first, while there is room for a source beside its packed form.
    embedding = from_hidden({EMBEDDING.removesuffix(".weight"): shard.vocab})
    # Quantised weights are made for the whole model, so there the whole head decides.
    tied = tensors.head_is_embedding(slice(None) if quantized else as_slice(shard.vocab))
    head = embedding if tied else from_hidden({HEAD.removesuffix(".weight"): shard.vocab})
    layers = [layer(index, own) for index, own in enumerate(shard.layers)]
    ropes = dict.fromkeys((spec.rope, spec.head_dim) for spec in config.attention_layers.values() if spec.rope)
    frequencies = {(rope, dim): backend.pack_vector(rope.frequencies(dim)) for rope, dim in ropes}
    final_norm = vector("model.norm", config.logit_scale)
    table_scale = math.sqrt(config.layer_input_size) * _EACH_OF_TWO
    look_up = tensors.table(LAYER_INPUTS, table_scale) if config.layer_input_size else None
    return Llama(config, backend, embedding, frequencies, layers, final_norm, head, quantize, look_up)
