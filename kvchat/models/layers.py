"""A layer's weights, in a back end's own types."""

from dataclasses import dataclass
from typing import Generic

from kvchat.backends.base import DeltaWeights, ExpertWeights, Matrix, Vector
from kvchat.core.states import StatePlace
from kvchat_weights.config import AttentionSpec, ConvolutionSpec, DeltaSpec, ExpertsSpec, Gain, SharedKvSpec


@dataclass(frozen=True)
class Attention(Generic[Matrix, Vector]):
    spec: AttentionSpec
    qkv: Matrix
    norms: tuple[Vector, ...]  # as rotate_and_store() takes them
    gate: Matrix | None
    sinks: Vector | None


@dataclass(frozen=True)
class SharedKvAttention(Generic[Matrix, Vector]):
    spec: SharedKvSpec
    query: Matrix
    norm: Vector


@dataclass(frozen=True)
class DeltaNet(Generic[Matrix, Vector]):
    spec: DeltaSpec
    place: StatePlace
    projection: Matrix
    weights: DeltaWeights[Vector]


@dataclass(frozen=True)
class Convolution(Generic[Matrix, Vector]):
    spec: ConvolutionSpec
    place: StatePlace
    projection: Matrix
    taps: Vector


Mixer = (
    Attention[Matrix, Vector]
    | SharedKvAttention[Matrix, Vector]
    | DeltaNet[Matrix, Vector]
    | Convolution[Matrix, Vector]
)


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    gate_up: Matrix
    down: Matrix
    activation: str
    gate: Matrix | None = None  # a shared expert's: one score, whose sigmoid weighs it


@dataclass(frozen=True)
class NormsApart(Generic[Vector]):
    router: Vector
    experts_in: Vector
    experts_out: Vector
    mlp_out: Vector


@dataclass(frozen=True)
class Experts(Generic[Matrix, Vector]):
    spec: ExpertsSpec
    router: Matrix
    weights: ExpertWeights[Matrix, Vector]
    norms: NormsApart[Vector] | None


@dataclass(frozen=True)
class LayerInput(Generic[Matrix, Vector]):
    """What a layer learns of a token directly: from its embedding, and from its row of a table."""

    columns: range  # of that table
    projection: Matrix
    norm: Vector
    gate: Matrix
    activation: str
    out: Matrix
    out_norm: Vector


@dataclass(frozen=True)
class Layer(Generic[Matrix, Vector]):
    mixer_norm: Vector
    mixer: Mixer[Matrix, Vector]
    mixer_out: Matrix
    mixer_out_norm: Vector | None
    mlp_norm: Vector
    mlp: Mlp[Matrix] | None  # a layer has this, or experts, or both
    experts: Experts[Matrix, Vector] | None
    mlp_out_norm: Vector | None
    input: LayerInput[Matrix, Vector] | None
    gain: Gain  # of the hidden state, at its end
