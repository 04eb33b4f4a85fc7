"""How a file names and arranges its tensors. The rest of kvchat knows them only as a Llama checkpoint has them."""

import re
from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np

from .arrays import Numpy


def expert_in(name: str) -> int | None:
    """The number of the expert that one of Llama's names belongs to."""
    found = re.search(r"\.experts\.(\d+)\.", name)
    return int(found[1]) if found else None


@dataclass(frozen=True)
class TensorLayout:
    # Llama's -> those that a file may have instead, between spaces. They may stack several. {} is an expert's number,
    # and a layer's name that begins with / is one for all layers.
    names: dict[str, str] = field(default_factory=dict)
    layer_prefix: str = "model.layers"
    pairs_neighbours: bool = False  # whether RoPE turns a head's rows 2i and 2i + 1 together
    norms_lack_one: bool = False  # whether a norm multiplies by 1 + its weight. A delta net's never does
    rates_are_logs: bool = True  # whether a delta net's A_log is stored as it is, and not as -exp(A_log)
    alternates_gate_and_up: bool = False  # row by row, where one tensor has both
    transposes_experts: bool = False  # if they are stacked, and not quantised

    def stored_name(self, name: str, stored: Container[str]) -> str:
        """The first of its names that is stored, or else the first."""
        stem = name.removesuffix(".weight").removesuffix(".bias")
        kind = name.removeprefix(stem)
        prefix = ""
        if in_layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem):
            prefix, stem = f"{self.layer_prefix}.{in_layer[1]}.", in_layer[2]
        expert = expert_in(stem)
        pattern = stem.replace(f".{expert}.", ".{}.")
        stems = self.names.get(pattern, pattern).replace("{}", str(expert)).split()
        choices = [(each[1:] if each.startswith("/") else prefix + each) + kind for each in stems]
        return next((each for each in choices if each in stored), choices[0])

    def head_order(self, head_dim: int, rotated_dims: int) -> Numpy | None:
        """The stored rows of a query or key head, ordered so that row i is paired with row i + head_dim / 2.

        Queries and keys get the same order, so their products do not change. None if they are stored so.
        """
        if not self.pairs_neighbours and rotated_dims == head_dim:
            return None
        pairs = np.arange(head_dim).reshape(-1, 2)
        if not self.pairs_neighbours:
            pairs[: rotated_dims // 2] = np.arange(rotated_dims).reshape(2, -1).T
        return pairs.T.flatten()
