"""A GGUF file's keys, as the config.json that they came from."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import convert
from ..config import Config, DeltaSpec, LayerSpec
from ..families import FAMILIES, refusal
from ..fields import Fields
from ..files import InconsistentError
from ..parsing import parse_config
from .header import READABLE_TYPES, Header

_FAMILIES = {
    "llama": "llama",
    "mistral3": "ministral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
    "granite": "granite",
    "phi3": "phi3",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "granitemoe": "granitemoe",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2_moe",
}
# Keys that config.json has under another name. parse_config() checks them.
_RENAMED = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attention.causal": "is_causal",
    "attention.rope_pattern": "no_rope_layers",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "num_dense_layers",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
    "shortconv.l_cache": "conv_L_cache",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_RENAMED_IN_ROPE = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_SAMPLING = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}
_GEMMA_27B_LAYERS = 62


def generation_of(header: Header) -> dict[str, Any]:
    given = _renamed(header.keys, _SAMPLING)
    # They are float32, in which 0.6 is 0.60000002.
    return {name: round(value, 6) if isinstance(value, float) else value for name, value in given.items()}


def config_of(header: Header, source: str) -> Config:
    architecture = _supported_architecture(header, source)
    fields = Fields(_own_keys(header, architecture), source)
    family = "mixtral" if architecture == "llama" and fields.raw.get("expert_count") else _FAMILIES[architecture]
    fields, own = _OWN_SETTINGS[architecture](fields, header) if architecture in _OWN_SETTINGS else (fields, {})
    config = parse_config(_as_config_json(family, fields, header) | own, source)

    rope = config.rope
    if "rope_freqs.weight" in header.tensors:
        pairs = fields.count("attention.key_length", next(iter(config.attention_layers.values())).head_dim) // 2
        rope = replace(rope, divisors=_rope_tensors(header, source).numbers("rope_freqs", pairs))
    rope = replace(rope, amplitude=rope.amplitude * fields.number("rope.scaling.attn_factor", 1))
    if "granite" in family and not fields.flag("rope.scaling.finetuned", True):  # llama.cpp's switch for RoPE
        config = config.with_rope(None)
    config = config.with_rope(rope)
    first = f"blk.{min(config.attention_layers)}"
    return replace(
        config,
        layers=tuple(map(_with_tiled_heads, config.layers)),
        qkv_bias=any(f"{first}.attn_{name}.bias" in header.tensors for name in ("q", "qkv")),
        output_bias=f"{first}.attn_output.bias" in header.tensors,
        mlp_bias=any(f"blk.0.{name}.bias" in header.tensors for name in ("ffn_down", "ffn_down_exps")),
    )


def _with_tiled_heads(layer: LayerSpec) -> LayerSpec:
    return replace(layer, mixer=replace(layer.mixer, tiles_heads=True)) if isinstance(layer.mixer, DeltaSpec) else layer


def _supported_architecture(header: Header, source: str) -> str:
    architecture = str(header.keys.get("general.architecture"))
    if header.keys.get("general.type") == "adapter":
        raise refusal(source, "is a LoRA adapter", "Merge it into its base model first.")
    if architecture not in _FAMILIES:
        raise refusal(source, f"has the architecture {architecture!r:.60}")
    if _is_from_ollamas_converter(header, architecture):
        raise refusal(source, f"is ollama's own form of {architecture}", "Use a GGUF file from the hub, for llama.cpp.")
    kinds = {tensor.dtype for tensor in header.tensors.values()}
    if unreadable := sorted(kinds - set(READABLE_TYPES)):
        raise refusal(source, f"has {' and '.join(unreadable)} weights", "Use another of its files, such as Q4_K_M.")
    return architecture


def _is_from_ollamas_converter(header: Header, architecture: str) -> bool:
    """Its Gemma 3 and Mistral 3 have other keys for RoPE, and leave some settings to ollama's code."""
    if any(name.startswith(("v.", "mm.")) for name in header.tensors):  # llama.cpp keeps these in a file of their own
        return True
    if architecture == "gemma3" and header.keys.get("tokenizer.ggml.model") == "llama":
        return "tokenizer.ggml.add_space_prefix" not in header.keys
    return any(f"{architecture}.rope.{key}" in header.keys for key in ("scaling_beta", "scaling.mscale_all_dim"))


def _own_keys(header: Header, architecture: str) -> dict[str, Any]:
    """The architecture's keys, without their prefix. A list of equal counts for the layers becomes one count.

    A layer without attention has 0 heads there.
    """
    keys = header.keys_under(f"{architecture}.")
    for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
        if isinstance(keys.get(key), list) and len(counts := set(keys[key]) - {0}) == 1:
            keys[key] = counts.pop()
    return keys


def _renamed(keys: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {name: keys[key] for key, name in names.items() if key in keys}


def _as_config_json(family: str, fields: Fields, header: Header) -> dict[str, Any]:
    hidden = fields.count("embedding_length")
    heads = fields.count("attention.head_count")
    head_dim = fields.count("attention.key_length", max(hidden // heads, 1))
    blocks = fields.count("block_count", maximum=4096)
    layers = blocks - fields.count("nextn_predict_layers", 0, minimum=0, maximum=blocks - 1)
    context = fields.count("context_length")
    defaults = FAMILIES[family].defaults
    embedding = header.tensors.get("token_embd.weight")
    rope = _rope_settings(fields, header, head_dim)
    raw = {
        "model_type": family,
        "vocab_size": embedding.shape[0] if embedding else 1,  # Tensors reports a missing embedding later
        "hidden_size": hidden,
        "intermediate_size": fields.count("feed_forward_length", fields.raw.get("expert_feed_forward_length")),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": fields.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": context,
        "original_max_position_embeddings": rope["original_max_position_embeddings"],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "sliding_window": fields.raw.get("attention.sliding_window") or None,
        "rope_theta": defaults["rope_theta"] if "rope_local_base_freq" in defaults else 10000,
        "rope_scaling": rope,
        "attention_multiplier": head_dim**-0.5,
        "norm_topk_prob": True,  # llama.cpp takes it for granted
        "mlp_only_layers": [layer for layer in range(layers) if f"blk.{layer}.ffn_down.weight" in header.tensors],
        # GGUF has no key for this. Only the 27B Gemma differs, and it is known by its number of layers.
        "query_pre_attn_scalar": hidden / heads if layers == _GEMMA_27B_LAYERS else head_dim,
    }
    if FAMILIES[family].recurrent_kind:
        raw |= _recurrent_settings(fields, header, layers)
    pattern = fields.raw.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        raw["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    else:
        raw["sliding_window_pattern"] = pattern
    return raw | _renamed(fields.raw, _RENAMED)


def _gpt_oss(fields: Fields, header: Header) -> tuple[Fields, dict[str, Any]]:
    own = {
        "sliding_window": fields.count("attention.sliding_window"),
        "num_experts_per_tok": fields.count("expert_used_count"),
        "rope_theta": fields.number("rope.freq_base"),
    }
    return fields.with_values({"rope.scaling.yarn_truncate": fields.flag("rope.scaling.yarn_truncate")}), own


def _gemma4(fields: Fields, header: Header) -> tuple[Fields, dict[str, Any]]:
    """Its keys have a list where the layers differ."""
    if "rope_freqs.weight" not in header.tensors:
        raise InconsistentError(f"{fields.source} lacks the tensor rope_freqs.weight", "Convert it again.")

    def of_layer(key: str, layer: int) -> Any:
        value = fields.raw.get(key)
        return value[layer] if isinstance(value, list) and value else value

    layers = fields.count("block_count", maximum=4096)
    slides = fields.per_layer("attention.sliding_window_pattern", layers, (True, False))
    kv_heads, width = "attention.head_count_kv", "feed_forward_length"
    sliding = slides.index(True) if True in slides else 0
    own = {
        "head_dim": fields.count("attention.key_length_swa"),
        "global_head_dim": fields.count("attention.key_length"),
        "num_global_key_value_heads": of_layer(kv_heads, -1),
        "attention_k_eq_v": _lacks_values(header, slides.index(False) if False in slides else 0),
        "use_double_wide_mlp": of_layer(width, -1) != of_layer(width, 0),
        "hidden_size_per_layer_input": fields.raw.get("embedding_length_per_layer_input", 0),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in header.tensors,
        "sliding_window": fields.count("attention.sliding_window"),
        "rope_parameters": {},  # rope_freqs says which pairs turn
    }
    return fields.with_values({kv_heads: of_layer(kv_heads, sliding), width: of_layer(width, 0)}), own


def _lacks_values(header: Header, layer: int) -> bool:
    return f"blk.{layer}.attn_k.weight" in header.tensors and f"blk.{layer}.attn_v.weight" not in header.tensors


# Each gives the keys as the other architectures have them, and what else its config.json would say.
_OWN_SETTINGS = {"gpt-oss": _gpt_oss, "gemma4": _gemma4}


def _recurrent_settings(fields: Fields, header: Header, layers: int) -> dict[str, Any]:
    """Files list the kinds of layers in several ways, but their tensors always show them."""

    def kind(layer: int) -> str:
        if f"blk.{layer}.ssm_a" in header.tensors:
            return "linear_attention"
        return "conv" if f"blk.{layer}.shortconv.conv.weight" in header.tensors else "full_attention"

    return {
        "layer_types": list(map(kind, range(layers))),
        "linear_value_head_dim": fields.count("ssm.inner_size", 1) // fields.count("ssm.time_step_rank", 1),
        "block_auto_adjust_ff_dim": False,
        "use_expert_bias": any(".exp_probs_b." in name for name in header.tensors),
    }


def _rope_settings(fields: Fields, header: Header, head_dim: int) -> dict[str, Any]:
    factor = fields.raw.get("rope.scaling.factor") or fields.raw.get("rope.scale_linear") or 1
    kind = fields.raw.get("rope.scaling.type", "linear")
    trained = fields.count("rope.scaling.original_context_length", fields.count("context_length"))
    settings = {
        "rope_type": "default" if kind == "none" or (kind == "linear" and factor == 1) else kind,
        "factor": factor,
        "original_max_position_embeddings": trained,
        "partial_rotary_factor": fields.count("rope.dimension_count", head_dim) / head_dim,
        "mscale": 1,
    }
    if "rope_factors_long.weight" in header.tensors:
        factors = _rope_tensors(header, fields.source).raw
        settings["rope_type"] = "longrope"
        settings["short_factor"] = factors.get("rope_factors_short")
        settings["long_factor"] = factors["rope_factors_long"]
        settings["attention_factor"] = 1  # rope.scaling.attn_factor has it
    return settings | _renamed(fields.raw, _RENAMED_IN_ROPE)


def _rope_tensors(header: Header, source: str) -> Fields:
    own = {name: tensor for name, tensor in header.tensors.items() if name.startswith("rope_")}
    lists = {name.removesuffix(".weight"): convert(each.map(), np.float32).tolist() for name, each in own.items()}
    return Fields(lists, source)
