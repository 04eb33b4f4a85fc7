"""A layer's weights, in a back end's own types."""

from dataclasses import dataclass
from typing import Generic

from kvchat.backends.base import DeltaWeights, Matrix, Vector
from kvchat.core.states import StatePlace
from kvchat_weights.config import AttentionSpec, ConvolutionSpec, DeltaSpec, ExpertsSpec


@dataclass(frozen=True)
class Attention(Generic[Matrix, Vector]):
    spec: AttentionSpec
    qkv: Matrix
    qk_norms: tuple[Vector, Vector] | None
    gate: Matrix | None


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


Mixer = Attention[Matrix, Vector] | DeltaNet[Matrix, Vector] | Convolution[Matrix, Vector]


@dataclass(frozen=True)
class Mlp(Generic[Matrix]):
    gate_up: Matrix
    down: Matrix
    gate: Matrix | None = None  # a shared expert's: one score, whose sigmoid weighs it


@dataclass(frozen=True)
class Experts(Generic[Matrix, Vector]):
    spec: ExpertsSpec
    router: Matrix
    bias: Vector | None
    gate_up: Matrix
    down: Matrix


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
