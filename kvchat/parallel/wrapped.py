"""A back end's operations, for a subclass to put collectives between. llama.py does not know."""

from dataclasses import dataclass
from typing import Any, Generic, cast

from kvchat.backends.base import Activation, BackendOps, Matrix, Ops, Vector
from kvchat.models.llama import Model

from .world import World


@dataclass
class Wrapped(Generic[Activation, Matrix, Vector]):
    ops: BackendOps[Activation, Matrix, Vector]
    model: Model
    world: World

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def forward(self) -> Activation:
        return self.model.forward(cast(Ops[Activation, Matrix, Vector], self))
