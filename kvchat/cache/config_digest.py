"""Names a model's config in saved caches. It must never change, or they would all be computed again.

The name is a hash of the config's repr() in file version 2, which had one shape for all layers. Layers that this cannot
describe are added after it. A field is left out at its default, so that a new one changes no name.
"""

import hashlib
from dataclasses import fields, is_dataclass
from typing import Any

from kvchat_weights import Config
from kvchat_weights.config import AttentionSpec, DenseSpec, LayerSpec

_ORDER = (
    *("family", "vocab_size", "hidden_size", "intermediate_size", "heads", "kv_heads", "head_dim", "norm_eps"),
    *("max_context", "rope", "windows", "rotates", "qkv_bias", "output_bias", "mlp_bias", "qk_norm", "tied", "dtype"),
    *("sliding_rope", "activation", "out_norms", "embedding_scale", "residual_scale", "query_gain", "logit_scale"),
    "logit_cap",
)
_NEVER_LEFT_OUT = ("factor", "trained", "turns", "truncate", "amplitude")  # of a Rope


def config_digest(config: Config) -> str:
    named = _named(config) | _flat_layers(config) | {"layers": None, "unused_rope": None}
    ordered = dict.fromkeys(_ORDER) | named
    text = _call("Config", {name: value for name, value in ordered.items() if value is not None})
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _flat_layers(config: Config) -> dict[str, Any]:
    """What is None is left out."""
    mixers = list(config.attention_layers.values())
    first = mixers[0]
    mlp = config.layers[0].mlp
    sliding_rope = None
    if config.family == "gemma3_text":
        sliding_rope = next((mixer.rope for mixer in mixers if mixer.window), config.unused_rope)

    def as_described(mixer: AttentionSpec) -> LayerSpec:
        rope = sliding_rope if mixer.window and sliding_rope else config.rope
        described = AttentionSpec(first.heads, first.kv_heads, first.head_dim, mixer.window, mixer.rope and rope)
        return LayerSpec(described, DenseSpec(mlp.size, mlp.activation))

    flat = {
        "intermediate_size": mlp.size,
        "heads": first.heads,
        "kv_heads": first.kv_heads,
        "head_dim": first.head_dim,
        "windows": tuple(mixer.window for mixer in mixers),
        "rotates": tuple(mixer.rope is not None for mixer in mixers),
        "sliding_rope": sliding_rope,
        "activation": None if mlp.activation == "silu" else mlp.activation,
    }
    described = {number: as_described(mixer) for number, mixer in config.attention_layers.items()}
    return flat | {f"layer_{n}": layer for n, layer in enumerate(config.layers) if layer != described.get(n)}


def _named(value: Any) -> dict[str, Any]:
    own = {field: getattr(value, field.name) for field in fields(value)}
    return {field.name: each for field, each in own.items() if each != field.default or field.name in _NEVER_LEFT_OUT}


def _call(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_spelled(value)}' for key, value in arguments.items())})"


def _spelled(value: Any) -> str:
    return _call(type(value).__name__, _named(value)) if is_dataclass(value) else repr(value)
