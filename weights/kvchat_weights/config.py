"""One description of a model, whatever its family."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from .rope import Rope


class Gain(NamedTuple):
    """factor * (1 + growth * ln(1 + position // period))"""

    factor: float = 1.0
    growth: float = 0.0
    period: int = 1


NO_GAIN = Gain()
# The activation "clamped" is (up + 1) * gate * sigmoid(SLOPE * gate), with the gate below CLAMP and up within it.
CLAMP = 7.0
SLOPE = 1.702


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None  # how many positions a token sees, itself included
    rope: Rope | None = None
    is_gated: bool = False  # whether its result is multiplied by the sigmoid of another projection
    has_sinks: bool = False  # one more score for each head, which has no value
    is_unscaled: bool = False  # scores are not divided by the root of head_dim
    norms_values: bool = False  # with an RMS norm that has no weight
    values_are_keys: bool = False  # as projected, before the norms and RoPE


@dataclass(frozen=True)
class SharedKvSpec:
    """Attention to an earlier layer's keys and values. Only such layers may follow it."""

    kv_from: int
    attention: AttentionSpec  # that layer's


@dataclass(frozen=True)
class ConvolutionSpec:
    """LFM2's mixer: c * convolution(b * x), for three projections. Its state is the latest b * x."""

    channels: int
    kernel: int  # how many tokens each channel sees

    @property
    def input_size(self) -> int:
        """The floats of a token that change the state."""
        return self.channels

    @property
    def state_size(self) -> int:
        return (self.kernel - 1) * self.channels


@dataclass(frozen=True)
class DeltaSpec:
    """The gated delta net. Its state is the latest inputs of its convolution, then [value_heads, key_dim, value_dim].

    A token's projections run queries, keys, values, then each head's strength and decay, then the output's gates.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel: int
    tiles_heads: bool = False  # whether value heads take the key heads in turn, as in GGUF, and not in runs

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_size

    @property
    def input_size(self) -> int:
        return self.channels + 2 * self.value_heads

    @property
    def state_size(self) -> int:
        return (self.kernel - 1) * self.channels + self.key_dim * self.value_size


RecurrentSpec = ConvolutionSpec | DeltaSpec


@dataclass(frozen=True)
class DenseSpec:
    size: int
    activation: str = "silu"  # or "gelu", in its tanh form, or "clamped"


@dataclass(frozen=True)
class ExpertsSpec:
    """A router scores `experts` MLPs for each token. The `chosen` best are weighed by the softmax of the scores."""

    size: int  # of each
    activation: str
    experts: int
    chosen: int
    renormalises: bool = True  # whether the weights of the chosen add up to 1
    sigmoid: bool = False  # each score's sigmoid takes the place of the softmax
    has_bias: bool = False  # it is added to those sigmoids in order to choose, but not to weigh
    scale: float = 1.0  # of the weights
    shared_size: int = 0  # of an MLP beside the experts that every token goes through, behind a sigmoid gate
    # In place of that gate, the router, the experts and the MLP have norms of their own, and each expert has a scale.
    is_normed_apart: bool = False


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | SharedKvSpec | RecurrentSpec
    mlp: DenseSpec | ExpertsSpec

    @property
    def attention(self) -> AttentionSpec | None:
        mixer = self.mixer.attention if isinstance(self.mixer, SharedKvSpec) else self.mixer
        return mixer if isinstance(mixer, AttentionSpec) else None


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
    layer_input_size: int = 0  # of what each layer gets of a token besides the hidden state
    scales_layers: bool = False  # whether each layer ends by multiplying the hidden state by a number of its own

    @property
    def reach(self) -> int:
        """The longest text for its RoPE as that is set now."""
        is_short = self.rope.long_divisors and not self.rope.is_long
        return min(self.rope.trained, self.max_context) if is_short else self.max_context

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, ExpertsSpec) for layer in self.layers)

    @property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        """Those with keys and values of their own, by their numbers. There is at least one."""
        return {number: each.mixer for number, each in enumerate(self.layers) if isinstance(each.mixer, AttentionSpec)}

    def readers_of(self, layer: int) -> int:
        """How many layers attend to its keys and values."""
        return 1 + sum(isinstance(each.mixer, SharedKvSpec) and each.mixer.kv_from == layer for each in self.layers)

    @property
    def recurrent_layers(self) -> dict[int, RecurrentSpec]:
        return {number: each.mixer for number, each in enumerate(self.layers) if isinstance(each.mixer, RecurrentSpec)}

    def at_context(self, context: int) -> "Config":
        """longrope has other frequencies for long texts. Changing them would void the cache, so they are set once."""
        is_long = bool(self.rope.long_divisors) and context > self.rope.trained
        return self if is_long == self.rope.is_long else self.with_rope(replace(self.rope, is_long=is_long))

    def with_rope(self, rope: Rope | None) -> "Config":
        """Replaces it in the layers that share the model's RoPE. A layer's own stays, even if it is equal."""
        layers = list(self.layers)
        for number, layer in enumerate(self.layers):
            if layer.attention and layer.attention.rope is self.rope:
                own = replace(layer.attention, rope=rope)
                mixer = replace(layer.mixer, attention=own) if isinstance(layer.mixer, SharedKvSpec) else own
                layers[number] = replace(layer, mixer=mixer)
        return replace(self, layers=tuple(layers), rope=rope or self.rope)
