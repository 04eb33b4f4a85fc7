"""Reads config.json, in every family's spelling."""

import math
from dataclasses import replace
from typing import Any

from .config import (
    CLAMP,
    SLOPE,
    Config,
    ConvolutionSpec,
    DeltaSpec,
    DenseSpec,
    ExpertsSpec,
    LayerSpec,
    RecurrentSpec,
)
from .families import FAMILIES, FEATURES, refusal, text_config
from .fields import Fields
from .parsing_attention import all_but_every, parse_attention

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "clamped_swiglu": "clamped"}
MAX_KERNEL = 8  # tokens of a convolution, as in kernels.h


def parse_config(raw: dict[str, Any], source: str) -> Config:
    text = text_config(raw, source)
    family = text["model_type"]
    traits = FAMILIES[family]
    given = {key: value for key, value in text.items() if key in traits.defaults or key not in FEATURES}
    given |= {ours: text[theirs] for theirs, ours in traits.synonyms.items() if theirs in text}
    given |= {"hidden_activation": traits.activation} if traits.activation else {}
    if given.get("rope_parameters") is None:
        given.pop("rope_parameters", None)
    fields = Fields({"max_position_embeddings": 32768} | traits.defaults | given, source)
    hidden = fields.count("hidden_size")
    layers = fields.count("num_hidden_layers", maximum=4096)
    attention = parse_attention(fields, family, layers)
    recurrent = _recurrent_layers(fields, traits.recurrent_kind, layers)
    mixers = [recurrent.get(number, each) for number, each in enumerate(attention.layers)]
    config = Config(
        family=family,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden,
        layers=tuple(map(LayerSpec, mixers, _mlps(fields, family, layers))),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        max_context=attention.max_context,
        rope=attention.rope,
        qkv_bias=fields.flag("attention_bias"),
        output_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
        qk_norm=False,
        tied=fields.flag("tie_word_embeddings"),
        dtype=str(text.get("dtype") or text.get("torch_dtype") or "bfloat16"),
        embedding_scale=math.sqrt(hidden) if traits.scales_embedding else fields.number("embedding_multiplier", 1),
        residual_scale=fields.number("residual_multiplier", 1),
        query_gain=attention.query_gain,
        logit_scale=1 / fields.number("logits_scaling", 1),
        logit_cap=fields.number("final_logit_softcapping") if fields.raw.get("final_logit_softcapping") else None,
        unused_rope=attention.unused_rope,
        layer_input_size=fields.count("hidden_size_per_layer_input", 0, minimum=0),
    )
    if config.layer_input_size and config.layers[0].mlp.activation != "gelu":
        raise fields.invalid("hidden_activation", "gelu_pytorch_tanh")
    return replace(config, **traits.model)


def _recurrent_layers(fields: Fields, kind: str | None, layers: int) -> dict[int, RecurrentSpec]:
    spec: RecurrentSpec
    if kind == "linear_attention":
        spec = _delta_net(fields)
        recurs = all_but_every(fields.count("full_attention_interval", 4), layers)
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
    widened = fields.count("num_kv_shared_layers", 0, minimum=0) if fields.flag("use_double_wide_mlp") else 0
    mlps = [dense] * (layers - widened) + [replace(dense, size=2 * dense.size)] * widened
    are_beside = "enable_moe_block" in fields.raw
    if not (fields.flag("enable_moe_block") if are_beside else FAMILIES[family].has_experts):
        return list(mlps)
    experts = _experts(fields, family, dense)
    if are_beside:
        return [replace(experts, shared_size=each.size, is_normed_apart=True) for each in mlps]
    interval = fields.count("decoder_sparse_step", 1)
    leading = range(fields.count("num_dense_layers", 0, minimum=0, maximum=layers))
    dense_layers = [*leading, *_layer_numbers(fields, "mlp_only_layers")]
    return [dense if layer in dense_layers or (layer + 1) % interval else experts for layer in range(layers)]


def _experts(fields: Fields, family: str, dense: DenseSpec) -> ExpertsSpec:
    count = fields.count(fields.first_of("num_local_experts", "num_experts"), maximum=1024)
    return ExpertsSpec(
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
    for key, usual in {"swiglu_limit": CLAMP, "swiglu_alpha": SLOPE}.items():
        if ACTIVATIONS[name] == "clamped" and fields.number(key, usual) != usual:
            raise refusal(fields.source, f"has a {key} other than {usual}")
    return ACTIVATIONS[name]
