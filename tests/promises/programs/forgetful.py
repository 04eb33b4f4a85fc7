"""examples/forgetful/forgetful.py at commit 40673a5. Do not adapt it to later changes."""

from dataclasses import dataclass

import numpy as np

from kvchat.plugin import ForgettingStrategy, Held


@dataclass(eq=False)
class ShortKeys(ForgettingStrategy):
    """Keeps the shortest keys, which tend to get the most attention (Devoto et al., 2024)."""

    first_layer: int = 2  # the rule is weak in the layers before, so those keep the newest tokens

    def score(self, held: Held) -> np.ndarray:
        if held.layer < self.first_layer:
            return held.indices
        return -np.linalg.norm(held.keys, axis=2)


@dataclass(eq=False)
class Random(ForgettingStrategy):
    """Keeps tokens by lot. A method that cannot beat this has found nothing."""

    seed: int = 0

    def score(self, held: Held) -> np.ndarray:
        # The same text must get the same scores, so the generator starts from the newest token's index.
        generator = np.random.default_rng([self.seed, held.layer, held.indices[0, -1]])
        return generator.random(held.indices.shape)
