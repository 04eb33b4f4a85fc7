"""How a file names and arranges its tensors. The rest of kvchat knows them only as a Llama checkpoint has them."""

import re
from dataclasses import dataclass, field

import numpy as np

from .arrays import Numpy
from .rope import Rope


@dataclass(frozen=True)
class TensorLayout:
    names: dict[str, str] = field(default_factory=dict)  # Llama's -> the file's, which may stack several in one
    layer_prefix: str = "model.layers"
    pairs_neighbours: bool = False  # whether RoPE turns a head's rows 2i and 2i + 1 together
    norms_lack_one: bool = False  # whether a norm multiplies by 1 + its weight

    def stored_name(self, name: str) -> str:
        stem, _, kind = name.rpartition(".")
        if in_layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem):
            layer, part = in_layer.groups()
            return f"{self.layer_prefix}.{layer}.{self.names.get(part, part)}.{kind}"
        return f"{self.names.get(stem, stem)}.{kind}"

    def head_order(self, head_dim: int, rope: Rope | None) -> Numpy | None:
        """The stored rows of a query or key head, ordered so that row i is paired with row i + head_dim / 2.

        Queries and keys get the same order, so their products do not change. None if they are stored so.
        """
        rotated_dims = rope.dims if rope and rope.dims else head_dim
        if not self.pairs_neighbours and rotated_dims == head_dim:
            return None
        pairs = np.arange(head_dim).reshape(-1, 2)
        if not self.pairs_neighbours:
            pairs[: rotated_dims // 2] = np.arange(rotated_dims).reshape(2, -1).T
        return pairs.T.flatten()
