"""PyramidKV (Cai et al., 2024): SnapKV's votes, with a larger budget for early layers than for late ones.

It shows `layer_share`. The mean over the layers is still `budget`. With `shared=true`, the heads of a layer share its
budget, as in Ada-KV (Feng et al., 2024).
"""

from dataclasses import dataclass

from kvchat.plugin import UsageError
from kvchat_strategies.snapkv import SnapKV


@dataclass(eq=False)
class PyramidKV(SnapKV):
    """Forgets more in each layer than in the one before."""

    recent: int | None = 8  # these stay in every layer, so the usual half of the budget would flatten the pyramid
    last: float = 0.2  # the last layer's budget, as a share of the mean

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.last <= 1:
            raise UsageError(f"last must be above 0 and at most 1; got {self.last}.")

    def layer_share(self, layer: int) -> float:
        depth = layer / max(len(self.model.config.layers) - 1, 1)
        return (2 - self.last) * (1 - depth) + self.last * depth
