"""The families that kvchat runs, and how each one's config and tensors differ from Llama's."""

from dataclasses import dataclass, field, replace
from typing import Any

from .files import CheckpointError
from .layout import TensorLayout


@dataclass(frozen=True)
class Family:
    # What transformers assumes where config.json is silent. A key in FEATURES counts only in a family that lists it.
    defaults: dict[str, Any]
    layout: TensorLayout = field(default_factory=TensorLayout)
    synonyms: dict[str, str] = field(default_factory=dict)  # its own keys, and the usual ones that they overrule
    qk_norm: bool = False
    gated_attention: bool = False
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
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "final_logit_softcapping": None,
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

_SHARED_MLP_NAMES = {
    "mlp.gate_proj": "shared_mlp.input_linear",
    "mlp.up_proj": "shared_mlp.input_linear",
    "mlp.down_proj": "shared_mlp.output_linear",
}
_PHI3_NAMES = {
    "self_attn.q_proj": "self_attn.qkv_proj",
    "self_attn.k_proj": "self_attn.qkv_proj",
    "self_attn.v_proj": "self_attn.qkv_proj",
    "mlp.gate_proj": "mlp.gate_up_proj",
    "mlp.up_proj": "mlp.gate_up_proj",
}
_GEMMA3_NAMES = {
    "attention_out_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
# A tensor for each expert, or one for all: as they were first published, and as transformers has them in memory.
_EXPERT_NAMES = {
    "mlp.router": "mlp.gate mlp.router block_sparse_moe.gate block_sparse_moe.router.layer block_sparse_moe.router",
    **{
        f"mlp.experts.{{}}.{name}": (
            f"mlp.experts.{{}}.{name} block_sparse_moe.experts.{{}}.{mixtrals} "
            f"block_sparse_moe.{granites} mlp.experts.{stacked} block_sparse_moe.experts.{stacked}"
        )
        for name, mixtrals, granites, stacked in (
            ("gate_proj", "w1", "input_linear", "gate_up_proj"),
            ("up_proj", "w3", "input_linear", "gate_up_proj"),
            ("down_proj", "w2", "output_linear", "down_proj"),
        )
    },
}
_QWEN3_5_NAMES = _EXPERT_NAMES | {"self_attn.gate_proj": "self_attn.q_proj"}
_LFM2_NAMES = {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_norm": "self_attn.q_layernorm",
    "self_attn.k_norm": "self_attn.k_layernorm",
    "self_attn.o_proj": "self_attn.out_proj",
    "conv.conv1d": "conv.conv",
    "mlp.router": "feed_forward.gate",
    "mlp.expert_bias": "feed_forward.expert_bias",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.experts.{}.gate_proj": "feed_forward.experts.{}.w1 feed_forward.experts.gate_up_proj",
    "mlp.experts.{}.up_proj": "feed_forward.experts.{}.w3 feed_forward.experts.gate_up_proj",
    "mlp.experts.{}.down_proj": "feed_forward.experts.{}.w2 feed_forward.experts.down_proj",
}

_QWEN3_5_FAMILY = Family(
    _QWEN3_5,
    TensorLayout(_QWEN3_5_NAMES, norms_lack_one=True),
    qk_norm=True,
    gated_attention=True,
    partial_rope=True,
    recurrent_kind="linear_attention",
)
_LFM2_FAMILY = Family(
    _LFM2 | _LFM2_WIDTH, TensorLayout(_LFM2_NAMES), _LFM2_SYNONYMS, qk_norm=True, recurrent_kind="conv"
)
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048} | _BIASES),
    "mistral": Family(_MISTRAL),
    "ministral": Family(_MISTRAL),  # how transformers saves a Mistral that has layer_types
    "ministral3": Family(_MINISTRAL3),
    "qwen2": Family(_QWEN),
    "qwen3": Family(_QWEN | {"head_dim": 128, "attention_bias": False}, qk_norm=True),
    "smollm3": Family(_SMOLLM3 | _BIASES),
    "granite": Family(_GRANITE | _BIASES),
    "granitemoehybrid": Family(
        _GRANITE | {"attention_bias": False, "shared_intermediate_size": 1024}, TensorLayout(_SHARED_MLP_NAMES)
    ),
    "phi3": Family(_PHI3, TensorLayout(_PHI3_NAMES), partial_rope=True),
    "gemma3_text": Family(_GEMMA3, TensorLayout(_GEMMA3_NAMES, norms_lack_one=True), qk_norm=True),
    "granitemoe": Family(_GRANITE | _EXPERTS | {"attention_bias": False}, TensorLayout(_EXPERT_NAMES)),
    "mixtral": Family(_MIXTRAL, TensorLayout(_EXPERT_NAMES)),
    "qwen3_moe": Family(_QWEN3_MOE | _QWEN3_ROUTING, TensorLayout(_EXPERT_NAMES), qk_norm=True),
    "qwen3_5_text": _QWEN3_5_FAMILY,
    "qwen3_5_moe_text": replace(_QWEN3_5_FAMILY, defaults=_QWEN3_5_MOE),
    "lfm2": _LFM2_FAMILY,
    "lfm2_moe": replace(_LFM2_FAMILY, defaults=_LFM2_MOE),
}
# The family of a multimodal model's language model, where its text_config names none.
_TEXT_HALVES = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_TIED_WRAPPERS = ("gemma3", "mistral3")  # by default, whatever their text_config says
_USE_ANOTHER = "Use a Llama, Mistral, Mixtral, Qwen, SmolLM, Granite, Phi-3, Gemma 3 or LFM2 checkpoint."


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
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "quantised") if isinstance(quantization, dict) else "quantised"
        remedy = "Use a GGUF file, or the original with --quantize q4 (quantize='q4' in Python)."
        raise refusal(source, f"has {str(method).upper()} weights", remedy)
    classes = raw.get("architectures")
    if isinstance(classes, list) and classes and not any(_is_plain_class(name, raw) for name in classes):
        raise refusal(source, f"has the architecture {classes[0]!r}")
    if text.get("is_causal") is False or text.get("use_bidirectional_attention"):
        raise refusal(source, "attends in both directions")
    return text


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
