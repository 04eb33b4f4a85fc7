"""What a strategy is shown when it must choose tokens to evict."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvchat.backends.cache import Cache
from kvchat_weights.arrays import Numpy, as_numpy, convert


@dataclass(frozen=True)
class Held:
    """One layer of a full cache. Its arrays are numpy's, and its slots run from the oldest token to the newest."""

    layer: int
    indices: Numpy  # [KV heads, slots]: each token's place in the text
    queries: Numpy  # [KV heads, query heads of each, observed_queries, head_dim]: those of the last slots, rotated
    _cache: Cache
    _slots: range

    @cached_property
    def _content(self) -> Numpy:
        index = list(self._cache.group.layers).index(self.layer)
        return as_numpy(self._cache.fetch(self._slots.start, self._slots.stop, slice(index, index + 1)))[:, 0]

    @cached_property
    def keys(self) -> Numpy:
        """float32 [KV heads, slots, head_dim], rotated as attention reads them."""
        return convert(self._content[:, 0], np.float32).swapaxes(0, 1)

    @cached_property
    def values(self) -> Numpy:
        """float32 [KV heads, slots, head_dim]."""
        return convert(self._content[:, 1], np.float32).swapaxes(0, 1)
