"""The tables that define GGUF's non-linear types. codebooks.json has them from the gguf package."""

import functools
import json
from importlib import resources
from typing import NamedTuple

import numpy as np

from .arrays import Numpy


class Codebook(NamedTuple):
    """What a code of four bits stands for.

    With a grid, a few neighbouring weights are one of its points, which gives each its low three bits. The fourth is
    the sign.
    """

    levels: Numpy  # int8 [16]
    unit: float  # what a level of 1 is worth
    grid: Numpy | None  # uint8 [points, 4 or 8]

    @property
    def unsigned_levels(self) -> Numpy:
        """Each plus 128, as dot-product instructions want them."""
        return self.levels.view(np.uint8) ^ 128


@functools.cache
def codebook(coding: str) -> Codebook | None:
    """None for a coding without one."""
    listed = json.loads(resources.files(__package__).joinpath("codebooks.json").read_bytes())["codebooks"].get(coding)
    if listed is None:
        return None
    points = [list(map(int, point)) for point in listed.get("grid", "").split()]
    grid = np.array(points, dtype=np.uint8) if points else None
    return Codebook(np.array(listed["levels"], dtype=np.int8), listed.get("unit", 1.0), grid)
