"""Reads config.json, in every family's spelling."""

import math
from typing import Any

from .config import (
    NO_GAIN,
    AttentionSpec,
    Config,
    ConvolutionSpec,
    DeltaSpec,
    DenseSpec,
    ExpertsSpec,
    Gain,
    LayerSpec,
    RecurrentSpec,
)
from .families import FAMILIES, FEATURES, refusal, text_config
from .fields import Fields
from .rope import Rope, parse_rope, rope_settings

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}
MAX_KERNEL = 8  # tokens of a convolution, as in kernels.h


def parse_config(raw: dict[str, Any], source: str) -> Config:
    text = text_config(raw, source)
    family = text["model_type"]
    traits = FAMILIES[family]
    defaults = traits.defaults
    given = {key: value for key, value in text.items() if key in defaults or key not in FEATURES}
    given |= {ours: text[theirs] for theirs, ours in traits.synonyms.items() if theirs in text}
    fields = Fields({"max_position_embeddings": 32768} | defaults | given, source)
    hidden = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_dim = fields.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2:
        raise fields.invalid("head_dim", "even")
    rotates = _rotates(fields, family, fields.count("num_hidden_layers", maximum=4096))
    rope, sliding_rope = _ropes(fields, family, head_dim)
    windows = _windows(fields, family, rotates)
    mlps = _mlps(fields, family, len(rotates))

    def attention(window: int | None, is_rotated: bool) -> AttentionSpec:
        own_rope = (sliding_rope if window and sliding_rope else rope) if is_rotated else None
        return AttentionSpec(heads, kv_heads, head_dim, window, own_rope, is_gated=traits.gated_attention)

    recurrent = _recurrent_layers(fields, traits.recurrent_kind, len(rotates))
    mixers = [recurrent.get(number, each) for number, each in enumerate(map(attention, windows, rotates))]
    is_gemma = family == "gemma3_text"
    return Config(
        family=family,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden,
        layers=tuple(map(LayerSpec, mixers, mlps)),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        max_context=max(fields.count("max_position_embeddings"), 0 if is_gemma else rope.reach),
        rope=rope,
        qkv_bias=fields.flag("attention_bias") or family == "qwen2",
        output_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
        qk_norm=traits.qk_norm,
        tied=fields.flag("tie_word_embeddings"),
        dtype=str(text.get("dtype") or text.get("torch_dtype") or "bfloat16"),
        out_norms=is_gemma,
        embedding_scale=math.sqrt(hidden) if is_gemma else fields.number("embedding_multiplier", 1),
        residual_scale=fields.number("residual_multiplier", 1),
        query_gain=_query_gain(fields, family, head_dim),
        logit_scale=1 / fields.number("logits_scaling", 1),
        logit_cap=fields.number("final_logit_softcapping") if fields.raw.get("final_logit_softcapping") else None,
        unused_rope=None if any(windows) else sliding_rope,
    )


def _recurrent_layers(fields: Fields, kind: str | None, layers: int) -> dict[int, RecurrentSpec]:
    spec: RecurrentSpec
    if kind == "linear_attention":
        spec = _delta_net(fields)
        recurs = _all_but_every(fields.count("full_attention_interval", 4), layers)
    elif kind == "conv":
        spec = ConvolutionSpec(fields.count("hidden_size"), _kernel(fields, "conv_L_cache"))
        attending = _layer_numbers(fields, "full_attn_idxs") or range(layers)
        recurs = tuple(layer not in attending for layer in range(layers))
        if fields.flag("conv_bias"):
            raise refusal(fields.source, "has biases in its convolutions")
    else:
        return {}
    if kinds := fields.per_layer("layer_types", layers, ("full_attention", kind)):
        recurs = tuple(each == kind for each in kinds)
    if all(recurs):
        raise refusal(fields.source, "has no attention layer")
    return {layer: spec for layer in range(layers) if recurs[layer]}


def _delta_net(fields: Fields) -> DeltaSpec:
    key_heads = fields.count("linear_num_key_heads")
    value_heads = fields.count("linear_num_value_heads")
    if value_heads % key_heads:
        raise fields.invalid("linear_num_value_heads", f"a multiple of linear_num_key_heads ({key_heads})")
    if _activation(fields) != "silu":
        raise fields.invalid("hidden_act", "silu")
    key_dim = fields.count("linear_key_head_dim")
    value_dim = fields.count("linear_value_head_dim")
    return DeltaSpec(key_heads, value_heads, key_dim, value_dim, _kernel(fields, "linear_conv_kernel_dim"))


def _kernel(fields: Fields, key: str) -> int:
    return fields.count(key, minimum=2, maximum=MAX_KERNEL)


def _layer_numbers(fields: Fields, key: str) -> list[int]:
    numbers = fields.raw.get(key) or []
    if not isinstance(numbers, list) or any(type(layer) is not int for layer in numbers):
        raise fields.invalid(key, "a list of layers' numbers")
    return numbers


def _mlps(fields: Fields, family: str, layers: int) -> list[DenseSpec | ExpertsSpec]:
    dense = DenseSpec(_dense_size(fields), _activation(fields))
    if not FAMILIES[family].has_experts:
        return [dense] * layers
    count = fields.count(fields.first_of("num_local_experts", "num_experts"), maximum=1024)
    experts = ExpertsSpec(
        size=fields.count("moe_intermediate_size", dense.size),
        activation=dense.activation,
        experts=count,
        chosen=fields.count("num_experts_per_tok", maximum=count),
        renormalises=fields.flag("norm_topk_prob", True),
        sigmoid=family == "lfm2_moe",
        has_bias=fields.flag("use_expert_bias"),
        scale=fields.number("routed_scaling_factor", 1),
        shared_size=fields.count("shared_expert_intermediate_size", 0, minimum=0),
    )
    interval = fields.count("decoder_sparse_step", 1)
    leading = range(fields.count("num_dense_layers", 0, minimum=0, maximum=layers))
    dense_layers = [*leading, *_layer_numbers(fields, "mlp_only_layers")]
    return [dense if layer in dense_layers or (layer + 1) % interval else experts for layer in range(layers)]


def _dense_size(fields: Fields) -> int:
    size = fields.count(fields.first_of("shared_intermediate_size", "intermediate_size"))
    if not fields.flag("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if fields.raw["block_ffn_dim_multiplier"] is None:
        return size
    size = int(size * fields.number("block_ffn_dim_multiplier"))
    return size + -size % fields.count("block_multiple_of")


def _activation(fields: Fields) -> str:
    name = str(fields.raw.get(fields.first_of("hidden_activation", "hidden_act"), "silu"))
    if name not in ACTIVATIONS:
        raise refusal(fields.source, f"uses the activation {name!r}")
    return ACTIVATIONS[name]


def _query_gain(fields: Fields, family: str, head_dim: int) -> Gain:
    if "attention_multiplier" in fields.raw:
        return Gain(fields.number("attention_multiplier") * math.sqrt(head_dim))
    if "query_pre_attn_scalar" in fields.raw:
        return Gain(math.sqrt(head_dim / fields.number("query_pre_attn_scalar")))
    if family == "ministral3" and (rope := rope_settings(fields)).raw.get("llama_4_scaling_beta"):
        return Gain(1.0, rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings"))
    return NO_GAIN


def _ropes(fields: Fields, family: str, head_dim: int) -> tuple[Rope, Rope | None]:
    """The model's RoPE, and that of the layers with a window if theirs differs."""
    if family != "gemma3_text":
        return parse_rope(fields, head_dim, family), None
    by_kind = fields.raw.get("rope_parameters") or {}
    if not isinstance(by_kind, dict) or not by_kind.keys() <= {"full_attention", "sliding_attention"}:
        raise fields.invalid("rope_parameters", "settings for full_attention and sliding_attention")
    full = {"rope_parameters": by_kind.get("full_attention")}
    sliding = {
        "rope_parameters": by_kind.get("sliding_attention"),
        "rope_theta": fields.raw["rope_local_base_freq"],
        "rope_scaling": None,
    }
    full_rope, sliding_rope = (parse_rope(fields.with_values(own), head_dim, family) for own in (full, sliding))
    return full_rope, sliding_rope


def _rotates(fields: Fields, family: str, layers: int) -> tuple[bool, ...]:
    if family == "granitemoehybrid":
        return (fields.raw.get("position_embedding_type") == "rope",) * layers
    if family != "smollm3":
        return (True,) * layers
    if listed := fields.per_layer("no_rope_layers", layers, (0, 1)):
        return tuple(map(bool, listed))  # despite the name, 1 means RoPE
    return _all_but_every(fields.count("no_rope_layer_interval", 4), layers)


def _windows(fields: Fields, family: str, rotates: tuple[bool, ...]) -> tuple[int | None, ...]:
    layers = len(rotates)
    enabled = fields.flag("use_sliding_window")
    if (family.startswith("qwen") and not enabled) or fields.raw.get("sliding_window") is None:
        return (None,) * layers
    if kinds := fields.per_layer("layer_types", layers, ("full_attention", "sliding_attention")):
        slides = tuple(kind == "sliding_attention" for kind in kinds)
    elif family == "smollm3":
        slides = tuple(enabled and not rotating for rotating in rotates)
    elif family == "gemma3_text":
        slides = _all_but_every(fields.count("sliding_window_pattern", 6), layers)
    else:
        first = fields.count("max_window_layers", 28, minimum=0) if family in ("qwen2", "qwen3") else 0
        slides = tuple(layer >= first for layer in range(layers))
    return tuple(fields.count("sliding_window") if sliding else None for sliding in slides)


def _all_but_every(interval: int, layers: int) -> tuple[bool, ...]:
    return tuple((layer + 1) % interval != 0 for layer in range(layers))
