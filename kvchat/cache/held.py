"""What a strategy is shown when it must choose tokens to evict."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvchat_weights.arrays import Numpy, convert


@dataclass(frozen=True)
class Held:
    """One layer, or one head of it if its heads differ in length. Slots run from the oldest token to the newest."""

    layer: int
    indices: Numpy  # [KV heads, slots]: each token's place in the text
    queries: Numpy  # [KV heads, query heads of each, observed_queries, head_dim]: those of the last slots, rotated
    weights: Numpy  # [KV heads, slots]: the most attention that any token of the trial paid to each
    state: dict[str, Numpy]  # by any name, float32 [KV heads, slots] that follow their rows. A new row has 0
    _read: Callable[[], Numpy]

    @cached_property
    def _content(self) -> Numpy:
        return self._read()

    @cached_property
    def keys(self) -> Numpy:
        """float32 [KV heads, slots, head_dim], rotated as attention reads them."""
        return convert(self._content[:, :, 0], np.float32)

    @cached_property
    def values(self) -> Numpy:
        """float32 [KV heads, slots, head_dim]."""
        return convert(self._content[:, :, 1], np.float32)
