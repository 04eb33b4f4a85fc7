"""Says which of a checkpoint's tensors make each part of the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvchat.backends.base import Backend, Matrix, Vector
from kvchat_weights import Checkpoint
from kvchat_weights.config import ExpertsSpec
from kvchat_weights.tensors import EMBEDDING, HEAD, ROUTER, mlp_names

from .llama import Layer, Llama
from .shard import Columns, LayerShard, Shard, as_slice, scaled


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
    shard = shard or Shard(config)
    quantized = quantize != "none"
    hidden = range(config.hidden_size)

    def vector(name: str, scale: float = 1) -> Vector:
        return backend.pack_vector(checkpoint.tensors.floats(f"{name}.weight") * scale)

    def from_hidden(outputs: dict[str, range], experts: int = 0) -> Matrix:
        return make_matrix([Slice(name, rows, hidden, experts=experts) for name, rows in outputs.items()])

    def to_hidden(names: list[str], inputs: Columns, experts: int = 0) -> Matrix:
        return make_matrix([Slice(name, hidden, inputs.held, is_summed=True, experts=experts) for name in names])

    def layer(name: str, own: LayerShard) -> Layer[Matrix, Vector]:
        attention = f"{name}.self_attn"
        mlps = [f"{name}.{each}" for each in mlp_names(own.whole)]
        experts = own.whole.mlp.experts if isinstance(own.whole.mlp, ExpertsSpec) else 0
        queries = scaled(own.heads, own.whole.mixer.head_dim)
        keys = scaled(own.kv_heads, own.whole.mixer.head_dim)
        return Layer(
            attention_norm=vector(f"{name}.input_layernorm"),
            qkv=from_hidden({f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}),
            qk_norms=(vector(f"{attention}.q_norm"), vector(f"{attention}.k_norm")) if config.qk_norm else None,
            attention_out=to_hidden([f"{attention}.o_proj"], own.attention_inputs(quantized)),
            mlp_norm=vector(f"{name}.post_attention_layernorm"),
            gate_up=from_hidden({f"{mlp}.{half}_proj": own.inner for half in ("gate", "up") for mlp in mlps}, experts),
            down=to_hidden([f"{mlp}.down_proj" for mlp in mlps], own.down_inputs(quantized), experts),
            attention_out_norm=vector(f"{name}.attention_out_norm") if config.out_norms else None,
            mlp_out_norm=vector(f"{name}.mlp_out_norm") if config.out_norms else None,
            router=from_hidden({f"{name}.{ROUTER}": range(experts)}) if experts else None,
        )

    # The largest matrices go first, while there is room for a source beside its packed form.
    embedding = from_hidden({EMBEDDING.removesuffix(".weight"): shard.vocab})
    # Quantised weights are made for the whole model, so there the whole head decides.
    tied = checkpoint.tensors.head_is_embedding(slice(None) if quantized else as_slice(shard.vocab))
    head = embedding if tied else from_hidden({HEAD.removesuffix(".weight"): shard.vocab})
    layers = [layer(f"model.layers.{index}", own) for index, own in enumerate(shard.layers)]
    ropes = dict.fromkeys((spec.mixer.rope, spec.mixer.head_dim) for spec in config.layers if spec.mixer.rope)
    frequencies = {(rope, dim): backend.pack_vector(rope.frequencies(dim)) for rope, dim in ropes}
    final_norm = vector("model.norm", config.logit_scale)
    return Llama(config, backend, embedding, frequencies, layers, final_norm, head, quantize)
