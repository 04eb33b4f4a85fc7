"""config.json, in every family's spelling, as one description of the model."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .families import FAMILIES, FEATURES, refusal, text_config
from .fields import Fields
from .rope import Rope, parse_rope, rope_settings

ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu"}


class Gain(NamedTuple):
    """factor * (1 + growth * ln(1 + position // period))"""

    factor: float = 1.0
    growth: float = 0.0
    period: int = 1


NO_GAIN = Gain()


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # how many positions a token sees, itself included
    rope: Rope | None = None


@dataclass(frozen=True)
class DenseSpec:
    size: int
    activation: str = "silu"  # or "gelu", in its tanh form


@dataclass(frozen=True)
class ExpertsSpec:
    """A router scores `experts` MLPs for each token. The `chosen` best are weighed by the softmax of the scores."""

    size: int  # of each
    activation: str
    experts: int
    chosen: int
    renormalises: bool = True  # whether the softmax covers only the chosen


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    mlp: DenseSpec | ExpertsSpec


@dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    max_context: int
    rope: Rope  # the one that sets its reach. A layer may have another, or none.
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    dtype: str

    # The defaults are Llama's.
    out_norms: bool = False  # whether each block's result is normalised before it is added
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each block's result
    query_gain: Gain = NO_GAIN  # besides the usual head_dim ** -0.5
    logit_scale: float = 1.0
    logit_cap: float | None = None
    unused_rope: Rope | None = None  # for sliding layers, in a model that has none. Saved caches are named by it too.

    @property
    def reach(self) -> int:
        """The longest text for its RoPE as that is set now."""
        is_short = self.rope.long_divisors and not self.rope.is_long
        return min(self.rope.trained, self.max_context) if is_short else self.max_context

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, ExpertsSpec) for layer in self.layers)

    def at_context(self, context: int) -> "Config":
        """longrope has other frequencies for long texts. Changing them would void the cache, so they are set once."""
        is_long = bool(self.rope.long_divisors) and context > self.rope.trained
        return self if is_long == self.rope.is_long else self.with_rope(replace(self.rope, is_long=is_long))

    def with_rope(self, rope: Rope | None) -> "Config":
        """Replaces it in the layers that share the model's RoPE. A layer's own stays, even if it is equal."""
        layers = tuple(
            replace(layer, mixer=replace(layer.mixer, rope=rope)) if layer.mixer.rope is self.rope else layer
            for layer in self.layers
        )
        return replace(self, layers=layers, rope=rope or self.rope)


def parse_config(raw: dict[str, Any], source: str) -> Config:
    text = text_config(raw, source)
    family = text["model_type"]
    defaults = FAMILIES[family].defaults
    given = {key: value for key, value in text.items() if key in defaults or key not in FEATURES}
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

    def layer(window: int | None, is_rotated: bool, mlp: DenseSpec | ExpertsSpec) -> LayerSpec:
        own_rope = sliding_rope if window and sliding_rope else rope
        return LayerSpec(AttentionSpec(heads, kv_heads, head_dim, window, own_rope if is_rotated else None), mlp)

    is_gemma = family == "gemma3_text"
    return Config(
        family=family,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden,
        layers=tuple(map(layer, windows, rotates, mlps)),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        max_context=max(fields.count("max_position_embeddings"), 0 if is_gemma else rope.reach),
        rope=rope,
        qkv_bias=fields.flag("attention_bias") or family == "qwen2",
        output_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
        qk_norm=family.startswith("qwen3") or is_gemma,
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


def _mlps(fields: Fields, family: str, layers: int) -> list[DenseSpec | ExpertsSpec]:
    size = fields.count(fields.first_of("shared_intermediate_size", "intermediate_size"))
    dense = DenseSpec(size, _activation(fields))
    if not FAMILIES[family].has_experts:
        return [dense] * layers
    count = fields.count(fields.first_of("num_local_experts", "num_experts"), maximum=1024)
    chosen = fields.count("num_experts_per_tok", maximum=count)
    renormalises = fields.flag("norm_topk_prob", True)
    experts = ExpertsSpec(fields.count("moe_intermediate_size", size), dense.activation, count, chosen, renormalises)
    interval = fields.count("decoder_sparse_step", 1)
    dense_layers = fields.raw.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or any(type(layer) is not int for layer in dense_layers):
        raise fields.invalid("mlp_only_layers", "a list of layers' numbers")
    return [dense if layer in dense_layers or (layer + 1) % interval else experts for layer in range(layers)]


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
        return parse_rope(fields, head_dim, is_phi=family == "phi3"), None
    by_kind = fields.raw.get("rope_parameters") or {}
    if not isinstance(by_kind, dict) or not by_kind.keys() <= {"full_attention", "sliding_attention"}:
        raise fields.invalid("rope_parameters", "settings for full_attention and sliding_attention")
    full = {"rope_parameters": by_kind.get("full_attention")}
    sliding = {
        "rope_parameters": by_kind.get("sliding_attention"),
        "rope_theta": fields.raw["rope_local_base_freq"],
        "rope_scaling": None,
    }
    return parse_rope(fields.with_values(full), head_dim), parse_rope(fields.with_values(sliding), head_dim)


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
