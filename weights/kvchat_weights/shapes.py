"""The tensors that a config implies, under Llama's names. What Llama lacks has another family's."""

import functools
import math

from .config import AttentionSpec, Config, ConvolutionSpec, DeltaSpec, DenseSpec, ExpertsSpec, LayerSpec, SharedKvSpec

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LAYER_INPUTS = "model.embed_tokens_per_layer.weight"  # it is never loaded
# Within a layer.
ROUTER = "mlp.router"
SHARED_EXPERT = "mlp.shared_expert"

Shapes = dict[str, tuple[int, ...]]


def expected_shapes(config: Config) -> Shapes:
    """Those that a file stacks are in its order."""
    shapes: Shapes = {}
    for index, layer in enumerate(config.layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in _layer(config, layer).items()}
    if size := config.layer_input_size:
        shapes[LAYER_INPUTS] = (config.vocab_size, len(config.layers) * size)
        shapes["model.per_layer_projection_norm.weight"] = (size,)
    tables = dict.fromkeys((EMBEDDING, HEAD), (config.vocab_size, config.hidden_size))
    return shapes | tables | {"model.norm.weight": (config.hidden_size,)}


def mlp_names(spec: DenseSpec | ExpertsSpec) -> list[str]:
    """Within the layer: its one MLP, or each of its experts."""
    return [f"mlp.experts.{number}" for number in range(spec.experts)] if isinstance(spec, ExpertsSpec) else ["mlp"]


def key_and_value_names() -> list[str]:
    """Within the layer. A file may have them even for one that reads another's."""
    return [f"self_attn.{name}.{kind}" for name in ("k_proj", "v_proj", "k_norm") for kind in ("weight", "bias")]


def _layer(config: Config, spec: LayerSpec) -> Shapes:
    hidden = config.hidden_size
    norms = ["input_layernorm", "post_attention_layernorm"]
    if config.out_norms:
        norms += ["attention_out_norm", "mlp_out_norm"]
    shapes = _norms(hidden, *norms)
    if config.layer_input_size:
        shapes |= _layer_input(hidden, config.layer_input_size)
    if config.scales_layers:
        shapes["layer_scalar"] = (1,)
    match spec.mixer:
        case AttentionSpec():
            shapes |= _attention(config, spec.mixer)
        case SharedKvSpec():
            attention = _attention(config, spec.mixer.attention)
            shapes |= {name: shape for name, shape in attention.items() if name not in key_and_value_names()}
        case DeltaSpec():
            shapes |= _delta_net(hidden, spec.mixer)
        case ConvolutionSpec():
            shapes |= _convolution(hidden, spec.mixer)
    for name in mlp_names(spec.mlp):
        shapes |= _mlp(config, name, spec.mlp.size)
    return shapes | _beside_experts(config, spec.mlp) if isinstance(spec.mlp, ExpertsSpec) else shapes


def _norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def _layer_input(hidden: int, size: int) -> Shapes:
    shapes = _linear("per_layer_model_projection", size, hidden) | _linear("per_layer_input_gate", size, hidden)
    return shapes | _linear("per_layer_projection", hidden, size) | _norms(hidden, "post_per_layer_input_norm")


def _linear(name: str, outputs: int, inputs: int, has_bias: bool = False) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    return shapes | {f"{name}.bias": (outputs,)} if has_bias else shapes


def _attention(config: Config, spec: AttentionSpec) -> Shapes:
    queries = spec.heads * spec.head_dim
    keys = spec.kv_heads * spec.head_dim
    shapes: Shapes = {}
    for name, outputs in {"q": queries, "gate": queries * spec.is_gated, "k": keys, "v": keys}.items():
        if outputs:
            shapes |= _linear(f"self_attn.{name}_proj", outputs, config.hidden_size, config.qkv_bias)
    if config.qk_norm:
        shapes |= _norms(spec.head_dim, "self_attn.q_norm", "self_attn.k_norm")
    if spec.has_sinks:
        shapes["self_attn.sinks"] = (spec.heads,)
    return shapes | _linear("self_attn.o_proj", config.hidden_size, queries, config.output_bias)


def _delta_net(hidden: int, spec: DeltaSpec) -> Shapes:
    return {
        "linear_attn.in_proj_qkv.weight": (spec.channels, hidden),
        "linear_attn.in_proj_z.weight": (spec.value_size, hidden),
        "linear_attn.in_proj_b.weight": (spec.value_heads, hidden),
        "linear_attn.in_proj_a.weight": (spec.value_heads, hidden),
        "linear_attn.conv1d.weight": (spec.channels, spec.kernel),
        "linear_attn.A_log": (spec.value_heads,),
        "linear_attn.dt_bias": (spec.value_heads,),
        "linear_attn.norm.weight": (spec.value_dim,),
        "linear_attn.out_proj.weight": (hidden, spec.value_size),
    }


def _convolution(hidden: int, spec: ConvolutionSpec) -> Shapes:
    return {
        "conv.in_proj.weight": (3 * spec.channels, hidden),
        "conv.conv1d.weight": (spec.channels, spec.kernel),
        "conv.out_proj.weight": (hidden, spec.channels),
    }


def _mlp(config: Config, name: str, size: int) -> Shapes:
    shapes = _linear(f"{name}.gate_proj", size, config.hidden_size, config.mlp_bias)
    shapes |= _linear(f"{name}.up_proj", size, config.hidden_size, config.mlp_bias)
    return shapes | _linear(f"{name}.down_proj", config.hidden_size, size, config.mlp_bias)


def _beside_experts(config: Config, spec: ExpertsSpec) -> Shapes:
    shapes = _linear(ROUTER, spec.experts, config.hidden_size, config.mlp_bias)
    if spec.has_bias:
        shapes["mlp.expert_bias"] = (spec.experts,)
    if spec.shared_size:
        shapes |= _mlp(config, SHARED_EXPERT, spec.shared_size)
    if spec.is_normed_apart:
        names = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
        shapes |= _norms(config.hidden_size, *names)
        shapes |= {"mlp.router_scale": (config.hidden_size,), "mlp.expert_scales": (spec.experts,)}
    elif spec.shared_size:
        shapes |= _linear(f"{SHARED_EXPERT}_gate", 1, config.hidden_size)
    return shapes


def loaded_shapes(config: Config, tied: bool) -> Shapes:
    """Of the tensors that take memory."""
    left_out = (LAYER_INPUTS, HEAD) if tied else (LAYER_INPUTS,)
    return {name: shape for name, shape in expected_shapes(config).items() if name not in left_out}


@functools.lru_cache(maxsize=8)
def parameter_count(config: Config, for_one_token: bool = False) -> int:
    """Of those that are loaded. A token leaves out the experts that are not chosen for it."""
    count = sum(map(math.prod, loaded_shapes(config, config.tied).values()))
    for layer in config.layers:
        if for_one_token and isinstance(layer.mlp, ExpertsSpec):
            count -= (layer.mlp.experts - layer.mlp.chosen) * 3 * layer.mlp.size * config.hidden_size
    return count
