"""Reads what config.json says of attention: heads, windows, RoPE, and which layers share keys and values."""

import math
from typing import Any, NamedTuple

from .config import NO_GAIN, AttentionSpec, Gain, SharedKvSpec
from .families import FAMILIES
from .fields import Fields
from .rope import Rope, parse_rope, rope_settings

_PER_LAYER = ("head_dim", "num_key_value_heads")


class Attention(NamedTuple):
    """Its other fields are Config's."""

    layers: list[AttentionSpec | SharedKvSpec]  # as if none were recurrent
    rope: Rope
    unused_rope: Rope | None
    max_context: int
    query_gain: Gain


def parse_attention(fields: Fields, family: str, layers: int) -> Attention:
    _, _, head_dim = _heads(fields)
    rotates = _rotates(fields, family, layers)
    rope, sliding_rope = _ropes(fields, family, head_dim)
    windows = _windows(fields, family, rotates)

    def spec(own: dict[str, Any], window: int | None, is_rotated: bool) -> AttentionSpec:
        return AttentionSpec(
            *_heads(fields.with_values(own)),
            window=window,
            rope=(sliding_rope if window and sliding_rope else rope) if is_rotated else None,
            values_are_keys=fields.flag("attention_k_eq_v") and not window,
            **FAMILIES[family].attention,
        )

    specs = list(map(spec, _own_settings(fields, windows), windows, rotates))
    max_context = max(fields.count("max_position_embeddings"), 0 if sliding_rope else rope.reach)
    unused_rope = None if any(windows) else sliding_rope
    return Attention(
        _with_sharing(fields, specs), rope, unused_rope, max_context, _query_gain(fields, family, head_dim)
    )


def _heads(fields: Fields) -> tuple[int, int, int]:
    """How many there are of queries and of keys, and their size."""
    heads = fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    head_dim = fields.count("head_dim", fields.count("hidden_size") // heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2:
        raise fields.invalid("head_dim", "even")
    return heads, kv_heads, head_dim


def _own_settings(fields: Fields, windows: tuple[int | None, ...]) -> list[dict[str, Any]]:
    """For each layer, where it differs from the rest. Published configs say so of all layers without a window."""
    by_layer = fields.raw.get("per_layer_config")
    if by_layer is None:
        full = {"head_dim": fields.count("global_head_dim")} if "global_head_dim" in fields.raw else {}
        if fields.flag("attention_k_eq_v") and fields.raw.get("num_global_key_value_heads") is not None:
            full["num_key_value_heads"] = fields.count("num_global_key_value_heads")
        return [{} if window else full for window in windows]
    if not (isinstance(by_layer, dict) and all(_is_a_layers_entry(*entry) for entry in by_layer.items())):
        raise fields.invalid("per_layer_config", f"{' or '.join(_PER_LAYER)} for some layers' numbers")
    numbered = {int(number): own for number, own in by_layer.items()}
    return [numbered.get(number, {}) for number in range(len(windows))]


def _is_a_layers_entry(number: str, own: object) -> bool:
    return number.isdecimal() and isinstance(own, dict) and own.keys() <= set(_PER_LAYER)


def _with_sharing(fields: Fields, specs: list[AttentionSpec]) -> list[AttentionSpec | SharedKvSpec]:
    """The last layers read the latest keys and values of their kind."""
    storing = len(specs) - fields.count("num_kv_shared_layers", 0, minimum=0, maximum=len(specs))
    latest = {spec: number for number, spec in enumerate(specs[:storing])}
    if not latest.keys() >= set(specs):
        raise fields.invalid("num_kv_shared_layers", "so few that a layer of each kind has its own keys and values")
    return [*specs[:storing], *(SharedKvSpec(latest[spec], spec) for spec in specs[storing:])]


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
    if "rope_local_base_freq" not in fields.raw:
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
    return all_but_every(fields.count("no_rope_layer_interval", 4), layers)


def _windows(fields: Fields, family: str, rotates: tuple[bool, ...]) -> tuple[int | None, ...]:
    layers = len(rotates)
    enabled = fields.flag("use_sliding_window")
    if (family.startswith("qwen") and not enabled) or fields.raw.get("sliding_window") is None:
        return (None,) * layers
    if kinds := fields.per_layer("layer_types", layers, ("full_attention", "sliding_attention")):
        slides = tuple(kind == "sliding_attention" for kind in kinds)
    elif family == "smollm3":
        slides = tuple(enabled and not rotating for rotating in rotates)
    elif usual := FAMILIES[family].defaults.get("sliding_window_pattern"):
        slides = all_but_every(fields.count("sliding_window_pattern", usual), layers)
    else:
        first = fields.count("max_window_layers", 28, minimum=0) if family in ("qwen2", "qwen3") else 0
        slides = tuple(layer >= first for layer in range(layers))
    if "global_head_dim" in fields.raw:  # there transformers overrules layer_types
        slides = (*slides[:-1], False)
    return tuple(fields.count("sliding_window") if sliding else None for sliding in slides)


def all_but_every(interval: int, layers: int) -> tuple[bool, ...]:
    return tuple((layer + 1) % interval != 0 for layer in range(layers))
