"""The families that kvchat runs, and how each one's config and tensors differ from Llama's."""

from dataclasses import dataclass, field, replace
from typing import Any

from . import tensor_names
from .files import CheckpointError
from .layout import TensorLayout


@dataclass(frozen=True)
class Family:
    # What transformers assumes where config.json is silent. A key in FEATURES counts only in a family that lists it.
    defaults: dict[str, Any]
    layout: TensorLayout = field(default_factory=TensorLayout)
    synonyms: dict[str, str] = field(default_factory=dict)  # its own keys, and the usual ones that they overrule
    attention: dict[str, Any] = field(default_factory=dict)  # fields of AttentionSpec that no key sets
    model: dict[str, Any] = field(default_factory=dict)  # likewise, of Config
    activation: str | None = None  # whatever the config says
    scales_embedding: bool = False  # by the root of hidden_size
    quantization: str | None = None  # the quant_method that it is published with
    partial_rope: bool = False  # whether partial_rotary_factor counts
    recurrent_kind: str | None = None  # in layer_types

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.defaults


_BIASES = {"attention_bias": False, "mlp_bias": False}
_MULTIPLIERS = {"embedding_multiplier": 1, "residual_multiplier": 1, "attention_multiplier": 1, "logits_scaling": 1}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096}
_SMOLLM3 = {"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6, "sliding_window": None}
_GRANITE = {"max_position_embeddings": 2048} | _MULTIPLIERS
_PHI3 = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_GEMMA3 = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "final_logit_softcapping": None,
}
_GEMMA4_SHAPE = {
    "vocab_size": 262144,
    "global_head_dim": 512,
    "per_layer_config": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
}
_GEMMA4_DENSE = {key: value for key, value in _GEMMA3.items() if key != "query_pre_attn_scalar"} | _GEMMA4_SHAPE
_GEMMA4_UNIFIED = _GEMMA4_DENSE | {"max_position_embeddings": 262144, "sliding_window": 1024}
_GEMMA4 = _GEMMA4_DENSE | {
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "enable_moe_block": False,
    "num_experts": None,
    "moe_intermediate_size": None,
}
_GPT_OSS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "sliding_window_pattern": 2,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False},
}
_MINISTRAL3 = {
    "max_position_embeddings": 262144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL = _MISTRAL | _EXPERTS | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_QWEN3_ROUTING = {
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
_QWEN3_MOE = _QWEN | {"num_key_value_heads": 4, "attention_bias": False, "num_experts": 128, "num_experts_per_tok": 8}
_QWEN3_5 = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_5_MOE = _QWEN3_5 | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,  # no layer is dense
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_LFM2 = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}
_LFM2_WIDTH = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256}
_LFM2_ROUTING = {"num_dense_layers": 2, "use_expert_bias": True, "routed_scaling_factor": 1, "norm_topk_prob": True}
_LFM2_MOE = _LFM2 | _LFM2_ROUTING | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}
_LFM2_SYNONYMS = {
    "norm_eps": "rms_norm_eps",
    "tie_embedding": "tie_word_embeddings",
    "block_ff_dim": "intermediate_size",
}
FEATURES = {
    *_GEMMA4_SHAPE.keys() - {"vocab_size", "rope_parameters"},
    "hidden_size_per_layer_input",
    "enable_moe_block",
    "sliding_window_pattern",
    *_LFM2_WIDTH,
    *_LFM2_ROUTING,
    "shared_expert_intermediate_size",
    *_BIASES,
    *_MULTIPLIERS,
    *_QWEN3_ROUTING,
    "sliding_window",
    "shared_intermediate_size",
    "hidden_activation",
    "query_pre_attn_scalar",
    "rope_local_base_freq",
    "final_logit_softcapping",
}

_QK_NORM = {"qk_norm": True}
_GEMMA3_NORMS = _QK_NORM | {"out_norms": True}
_GEMMA4_FAMILY = Family(
    _GEMMA4,
    TensorLayout(tensor_names.GEMMA4),
    {"top_k_experts": "num_experts_per_tok"},
    attention={"is_unscaled": True, "norms_values": True},
    model=_GEMMA3_NORMS | {"scales_layers": True},
    scales_embedding=True,
)
_QWEN3_5_FAMILY = Family(
    _QWEN3_5,
    TensorLayout(tensor_names.QWEN3_5, norms_lack_one=True),
    attention={"is_gated": True},
    model=_QK_NORM,
    partial_rope=True,
    recurrent_kind="linear_attention",
)
_LFM2_FAMILY = Family(
    _LFM2 | _LFM2_WIDTH, TensorLayout(tensor_names.LFM2), _LFM2_SYNONYMS, model=_QK_NORM, recurrent_kind="conv"
)
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048} | _BIASES),
    "mistral": Family(_MISTRAL),
    "ministral": Family(_MISTRAL),  # how transformers saves a Mistral that has layer_types
    "ministral3": Family(_MINISTRAL3),
    "qwen2": Family(_QWEN, model={"qkv_bias": True}),
    "qwen3": Family(_QWEN | {"head_dim": 128, "attention_bias": False}, model=_QK_NORM),
    "smollm3": Family(_SMOLLM3 | _BIASES),
    "granite": Family(_GRANITE | _BIASES),
    "granitemoehybrid": Family(
        _GRANITE | {"attention_bias": False, "shared_intermediate_size": 1024}, TensorLayout(tensor_names.SHARED_MLP)
    ),
    "phi3": Family(_PHI3, TensorLayout(tensor_names.PHI3), partial_rope=True),
    "gemma3_text": Family(
        _GEMMA3, TensorLayout(tensor_names.GEMMA3, norms_lack_one=True), model=_GEMMA3_NORMS, scales_embedding=True
    ),
    "gemma4_text": _GEMMA4_FAMILY,
    "gemma4_unified_text": replace(_GEMMA4_FAMILY, defaults=_GEMMA4_UNIFIED),
    "gpt_oss": Family(
        _GPT_OSS,
        TensorLayout(tensor_names.EXPERT, alternates_gate_and_up=True, transposes_experts=True),
        attention={"has_sinks": True},
        model={"mlp_bias": True},
        activation="clamped_swiglu",
        quantization="mxfp4",
    ),
    "granitemoe": Family(_GRANITE | _EXPERTS | {"attention_bias": False}, TensorLayout(tensor_names.EXPERT)),
    "mixtral": Family(_MIXTRAL, TensorLayout(tensor_names.EXPERT)),
    "qwen3_moe": Family(_QWEN3_MOE | _QWEN3_ROUTING, TensorLayout(tensor_names.EXPERT), model=_QK_NORM),
    "qwen3_5_text": _QWEN3_5_FAMILY,
    "qwen3_5_moe_text": replace(_QWEN3_5_FAMILY, defaults=_QWEN3_5_MOE),
    "lfm2": _LFM2_FAMILY,
    "lfm2_moe": replace(_LFM2_FAMILY, defaults=_LFM2_MOE),
}
# The family of a multimodal model's language model, where its text_config names none.
_TEXT_HALVES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_TIED_WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "mistral3")  # by default, whatever their text_config says
_USE_ANOTHER = "Use a Llama, Mistral, Mixtral, Qwen, SmolLM, Granite, Phi-3, Gemma, gpt-oss or LFM2 checkpoint."


def refusal(source: str, what: str, remedy: str = _USE_ANOTHER) -> CheckpointError:
    return CheckpointError(f"{source} {what}, which kvchat does not run. {remedy}")


def text_config(raw: dict[str, Any], source: str) -> dict[str, Any]:
    """The part of config.json that describes the language model. Refuses one that kvchat does not run."""
    outer_type = str(raw.get("model_type"))
    text = raw
    if outer_type in _TEXT_HALVES:
        if not isinstance(raw.get("text_config"), dict):
            raise CheckpointError(f"The config of {source} has no text_config. Use a complete checkpoint.")
        outer = {"tie_word_embeddings": True} if outer_type in _TIED_WRAPPERS else {}
        outer |= {key: raw[key] for key in ("tie_word_embeddings", "dtype", "torch_dtype") if key in raw}
        text = {"model_type": _TEXT_HALVES[outer_type]} | raw["text_config"] | outer

    family = str(text.get("model_type"))
    if family not in FAMILIES:
        raise refusal(source, f"has the architecture {family!r}")
    if family == "granitemoehybrid" and not _has_only_attention(text.get("layer_types")):
        raise refusal(source, "has Mamba layers", "Use a Granite without the -h in its name.")
    if not FAMILIES[family].has_experts and any(text.get(key) for key in ("num_local_experts", "num_experts")):
        raise refusal(source, f"is a {family} with experts", "Use a Mixtral, a Qwen3 or a Granite 3 with experts.")
    if (method := quantization_of(raw)) not in (None, FAMILIES[family].quantization):
        remedy = "Use a GGUF file, or the original with --quantize q4 (quantize='q4' in Python)."
        raise refusal(source, f"has {str(method).upper()} weights", remedy)
    classes = raw.get("architectures")
    if isinstance(classes, list) and classes and not any(_is_plain_class(name, raw) for name in classes):
        raise refusal(source, f"has the architecture {classes[0]!r}")
    if text.get("is_causal") is False or text.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise refusal(source, "attends in both directions")
    return text


def quantization_of(raw: dict[str, Any]) -> str | None:
    if not (settings := raw.get("quantization_config")):
        return None
    return str(settings.get("quant_method", "quantised")) if isinstance(settings, dict) else "quantised"


def _has_only_attention(kinds: object) -> bool:
    return isinstance(kinds, list) and bool(kinds) and all(kind in ("attention", "full_attention") for kind in kinds)


def _is_plain_class(name: object, raw: dict[str, Any]) -> bool:
    """Whether it names the family's usual class.

    Trainers may put a prefix in front, as in FSDPLlamaForCausalLM. But if the checkpoint brings its own code, such a
    name may be another architecture's, so it must match exactly.
    """
    family = str(raw["model_type"])
    task = "forconditionalgeneration" if family in _TEXT_HALVES else "forcausallm"
    plain = family.removesuffix("_text").replace("_", "") + task
    given = str(name).lower().replace("_", "")
    return given == plain if "AutoModelForCausalLM" in str(raw.get("auto_map")) else given.endswith(plain)
