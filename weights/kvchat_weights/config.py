"""config.json, in every family's spelling, as one description of the model."""

from dataclasses import dataclass
from typing import Any

from .fields import Fields
from .files import CheckpointError
from .rope import Rope, parse_rope

# What transformers assumes where a family's config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "smollm3": {"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6},
}
_DEFAULTS["ministral"] = _DEFAULTS["mistral"]  # how transformers saves a Mistral that has layer_types


@dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_context: int
    rope: Rope
    windows: tuple[int | None, ...]  # for each layer: how many positions a token sees, itself included
    rotates: tuple[bool, ...]  # for each layer
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    dtype: str

    @property
    def layers(self) -> int:
        return len(self.windows)


def parse_config(raw: dict[str, Any], source: str) -> Config:
    family = _supported_family(raw, source)
    fields = Fields({"max_position_embeddings": 32768} | _DEFAULTS[family] | raw, source)
    hidden = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_dim = fields.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2:
        raise fields.invalid("head_dim", "even")
    rotates = _rotates(fields, family, fields.count("num_hidden_layers", maximum=4096))
    rope = parse_rope(fields)
    attention_bias = family in ("llama", "qwen3", "smollm3") and fields.flag("attention_bias")
    return Config(
        family=family,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden,
        intermediate_size=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        max_context=max(fields.count("max_position_embeddings"), rope.reach),
        rope=rope,
        windows=_windows(fields, family, rotates),
        rotates=rotates,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "smollm3") and fields.flag("mlp_bias"),
        qk_norm=family == "qwen3",
        tied=fields.flag("tie_word_embeddings"),
        dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "bfloat16"),
    )


def _supported_family(raw: dict[str, Any], source: str) -> str:
    def refusal(what: str, remedy: str = "Use a Llama, Mistral, Qwen2, Qwen3 or SmolLM checkpoint.") -> Exception:
        return CheckpointError(f"{source} {what}, which kvchat does not run. {remedy}")

    family = str(raw.get("model_type"))
    if any(raw.get(key) for key in ("num_local_experts", "num_experts", "n_routed_experts")):
        raise refusal("is a mixture of experts", "Use a dense model.")
    if family not in _DEFAULTS:
        raise refusal(f"has the architecture {family!r}")
    if quantization := raw.get("quantization_config"):
        method = quantization.get("quant_method", "quantised") if isinstance(quantization, dict) else "quantised"
        raise refusal(
            f"has {str(method).upper()} weights",
            "Use the original checkpoint, with `quantize='q8'` or `quantize='q4'`.",
        )
    classes = raw.get("architectures")
    if isinstance(classes, list) and classes and not any(_is_plain_class(name, family, raw) for name in classes):
        raise refusal(f"has the architecture {classes[0]!r}")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise refusal(f"uses the activation {raw['hidden_act']!r}")
    if raw.get("is_causal") is False:
        raise refusal("attends in both directions")
    return family


def _is_plain_class(name: object, family: str, raw: dict[str, Any]) -> bool:
    """Trainers put their wrapper's name in front, as in FSDPLlamaForCausalLM. A class with its own code is no such."""
    plain = f"{family}forcausallm"
    if "AutoModelForCausalLM" in str(raw.get("auto_map")):
        return str(name).lower() == plain
    return str(name).lower().endswith(plain)


def _rotates(fields: Fields, family: str, layers: int) -> tuple[bool, ...]:
    if family != "smollm3":
        return (True,) * layers
    if listed := fields.per_layer("no_rope_layers", layers, (0, 1)):
        return tuple(map(bool, listed))  # despite the name, 1 means RoPE
    interval = fields.count("no_rope_layer_interval", 4)
    return tuple((layer + 1) % interval != 0 for layer in range(layers))


def _windows(fields: Fields, family: str, rotates: tuple[bool, ...]) -> tuple[int | None, ...]:
    layers = len(rotates)
    enabled = fields.flag("use_sliding_window")
    if family == "llama" or (family.startswith("qwen") and not enabled) or fields.raw.get("sliding_window") is None:
        return (None,) * layers
    if kinds := fields.per_layer("layer_types", layers, ("full_attention", "sliding_attention")):
        slides = [kind == "sliding_attention" for kind in kinds]
    elif family == "smollm3":
        slides = [enabled and not rotating for rotating in rotates]
    else:
        first = fields.count("max_window_layers", 28, minimum=0) if family.startswith("qwen") else 0
        slides = [layer >= first for layer in range(layers)]
    return tuple(fields.count("sliding_window") if sliding else None for sliding in slides)
