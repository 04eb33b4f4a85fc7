from collections.abc import Callable
from enum import Enum

import numpy as np
from numpy.typing import NDArray

_Bytes = NDArray[np.uint8]
_Floats = NDArray[np.float32]
_Indices = NDArray[np.int64]

PANEL: int

def variants() -> list[tuple[str, bool]]: ...  # each that is built, and whether it runs here
def find_difference(variant: str, /) -> str: ...
def mask(scores: _Floats, bits: bytearray, out: _Floats) -> None: ...
def sample(
    variant: str,
    logits: _Floats,
    scores: _Floats,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    draw: float,
    /,
) -> tuple[int, float]: ...

class Format(Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8 = 3
    q4 = 4
    linear4 = 5
    linear5 = 6
    linear6 = 7
    linear8 = 8
    table4 = 9

class Gate(Enum):
    none = 0
    silu = 1
    gelu = 2

class Pool:
    def __init__(self, threads: int, /) -> None: ...

class Activation:
    @property
    def width(self) -> int: ...

class Vector:
    def __init__(self, values: NDArray[np.float32], /) -> None: ...

class Matrix:
    def __init__(
        self,
        format: Format,
        outputs: int,
        inputs: int,
        codes: _Bytes,
        bias: _Floats | None = None,
        group: int = 32,
        scales: _Bytes | None = None,
        zeros: _Bytes | None = None,
        balance: _Floats | None = None,
        steps: _Bytes | None = None,
        offsets: _Bytes | None = None,
        offset_steps: _Bytes | None = None,
    ) -> None: ...

def interleave(pool: Pool, rows: _Bytes, element: int, out: _Bytes) -> None: ...

class Cache:
    def __init__(self, tiles: NDArray[np.uint8], format: Format, layers: int, heads: int, head_dim: int) -> None: ...

class Pass:
    def __init__(self, tokens: _Indices, positions: _Indices, outputs: _Indices, /) -> None: ...
    def add_group(self, slots: _Indices, /) -> None: ...
    def add_view(self) -> None: ...
    def add_segment(self, keys: _Indices, mask: NDArray[np.bool_], /) -> None: ...
    def observe(self, rows: _Indices, out: _Floats) -> None: ...

class Program:
    def __init__(self, pool: Pool, variant: str, /) -> None: ...
    def embed(self, table: Matrix, /) -> Activation: ...
    def angles(self, frequencies: Vector, scale: float, /) -> Activation: ...
    def norm(self, x: Activation, weight: Vector, eps: float, residual: Activation | None = None) -> Activation: ...
    def scale(self, x: Activation, factor: float, growth: float, period: int, /) -> Activation: ...
    def cap(self, x: Activation, limit: float, /) -> Activation: ...
    def linear(
        self, x: Activation, parts: tuple[Matrix, ...], residual: Activation | None, gate: Gate
    ) -> Activation: ...
    def rotate_and_store(
        self,
        qkv: Activation,
        angles: Activation | None,
        cache: Cache,
        group: int,
        layer: int,
        q_norm: Vector | None,
        k_norm: Vector | None,
        eps: float,
    ) -> Activation: ...
    def attend(
        self, q: Activation, cache: Cache, group: int, layer: int, view: int, partly: bool = False
    ) -> Activation: ...
    def select_outputs(self, x: Activation, /) -> Activation: ...
    def call(self, number: int, x: Activation, width: int, /) -> Activation: ...
    def run(
        self,
        inputs: Pass,
        result: Activation,
        out: _Floats,
        on_call: Callable[[int, _Floats, _Floats], None] | None = None,
    ) -> None: ...
