"""Rotary embeddings: every supported scaling comes down to a frequency per pair and one amplitude."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .arrays import Numpy, pad_to
from .families import FAMILIES
from .fields import Fields
from .files import CheckpointError

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    factor: float = 1.0
    trained: int = 0  # the context before scaling
    turns: tuple[float, float] = (0, 0)  # pairs that turn less often in `trained` are slowed; more often, kept
    truncate: bool = True
    amplitude: float = 1.0
    dims: int | None = None  # of a head that rotate, if not all do
    divisors: tuple[float, ...] = ()  # one for each frequency
    long_divisors: tuple[float, ...] = ()  # longrope's, which take their place in a context beyond `trained`
    is_long: bool = False
    turning: float = 1.0  # the share of the pairs that turn. Unlike `dims`, it leaves their frequencies as they are

    @property
    def reach(self) -> int:
        """Linear and YaRN configs often leave max_position_embeddings at its unscaled value."""
        return int(self.trained * self.factor) if self.kind in ("linear", "yarn") else 0

    def frequencies(self, head_dim: int) -> Numpy:
        """One for each pair of a head. A pair that does not rotate has 0, and the amplitude is not for it."""
        frequencies = self._scaled_frequencies(self.dims or head_dim)
        if divisors := self.long_divisors if self.is_long else self.divisors:
            frequencies = frequencies / np.array(divisors, dtype=np.float32)
        frequencies[int(self.turning * len(frequencies)) :] = 0
        return pad_to(frequencies, head_dim // 2)

    def _scaled_frequencies(self, head_dim: int) -> Numpy:
        """In float32, as transformers computes them: rounding here shows at distant positions."""
        pairs = np.arange(head_dim // 2, dtype=np.float32)
        # numpy's float32 power depends on the processor. Rounded from float64, it is the same everywhere.
        periods = np.power(np.float32(self.theta), 2 * pairs / head_dim, dtype=np.float64)
        plain: Numpy = 1 / periods.astype(np.float32)
        few, many = self.turns
        if self.kind == "llama3":
            kept = ((self.trained / (2 * math.pi / plain) - few) / (many - few)).clip(0, 1)
        elif self.kind == "yarn":
            first, last = (head_dim / 2 * math.log(self.trained / (n * 2 * math.pi), self.theta) for n in (many, few))
            if self.truncate:
                first = math.floor(first)
                last = math.ceil(last)
            first = max(first, 0)
            last = min(last, head_dim - 1)
            kept = 1 - ((pairs - first) / (last - first or 0.001)).clip(0, 1)
        else:
            return plain / self.factor
        blended: Numpy = plain / self.factor * (1 - kept) + plain * kept
        return blended


def rope_settings(config: Fields) -> Fields:
    key = "rope_scaling" if config.raw.get("rope_scaling") else "rope_parameters"
    given = config.raw.get(key) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise config.invalid(key, "one set of RoPE settings for all layers")
    outer = {name: config.raw[name] for name in ("rope_theta", "partial_rotary_factor") if name in config.raw}
    return Fields(outer | given, config.source)


def parse_rope(config: Fields, head_dim: int, family: str) -> Rope:
    fields = rope_settings(config)
    kind = fields.raw.get("rope_type") or fields.raw.get("type") or "default"
    if family == "phi3" and kind in ("su", "yarn"):  # its older names
        kind = "longrope"
    if kind not in _KINDS:
        raise CheckpointError(f"{config.source} has the RoPE type {kind!r}. Use one with {', '.join(_KINDS)}.")
    if kind == "proportional":
        turning = fields.number("partial_rotary_factor", 1)
        return Rope(kind, fields.number("rope_theta", 10000), fields.number("factor", 1), turning=turning)
    dims = int(head_dim * fields.number("partial_rotary_factor", 1) + 1e-9)
    if dims != head_dim and not FAMILIES[family].partial_rope:
        raise CheckpointError(f"{config.source} has a partial_rotary_factor. Use a checkpoint with full RoPE.")
    if dims % 2 or not 0 < dims <= head_dim:
        raise fields.invalid("partial_rotary_factor", f"a share of {head_dim} that is an even number")
    rope = _parse_scaling(kind, config, fields, dims)
    return rope if dims == head_dim else replace(rope, dims=dims)


def _parse_scaling(kind: str, config: Fields, fields: Fields, dims: int) -> Rope:
    theta = fields.number("rope_theta", 10000)
    if kind == "default":
        return Rope(kind, theta)

    longest = config.count("max_position_embeddings")
    original = "original_max_position_embeddings"
    trained = config.count(original, fields.count(original, longest))
    factor = fields.number("factor", longest / trained if kind in ("yarn", "longrope") else None)
    if kind == "longrope":
        implied = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
        return Rope(
            kind,
            theta,
            trained=trained,
            amplitude=fields.number("attention_factor", implied),
            divisors=fields.numbers("short_factor", dims // 2),
            long_divisors=fields.numbers("long_factor", dims // 2),
        )
    if kind == "linear":
        return Rope(kind, theta, factor, trained)
    if kind == "llama3":
        return Rope(kind, theta, factor, trained, (fields.number("low_freq_factor"), fields.number("high_freq_factor")))

    if theta == 1:
        raise fields.invalid("rope_theta", "another number than 1")

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    as_ratio = fields.raw.get("mscale") and fields.raw.get("mscale_all_dim")
    implied = gain(fields.number("mscale")) / gain(fields.number("mscale_all_dim")) if as_ratio else gain(1)
    turns = fields.number("beta_slow", 1), fields.number("beta_fast", 32)
    amplitude = fields.number("attention_factor", implied)
    return Rope(kind, theta, factor, trained, turns, fields.flag("truncate", True), amplitude)
