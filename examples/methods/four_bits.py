"""Keys and values in 4 bits each: turned by a random rotation, then rounded to the quantiles of a normal distribution.

It shows a `RowFormat`. With heads of 64 it takes 0.27 of f16's bytes.
"""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from kvchat.plugin import RowFormat
from kvchat_strategies.paged import Paged

QUANTILES = np.array([NormalDist().inv_cdf((code + 0.5) / 16) for code in range(16)], dtype=np.float32)
LEVELS = QUANTILES / QUANTILES[-1]  # a row's largest number is then exact, so a second rounding changes nothing


@cache
def rotation(head_dim: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(0).normal(size=(head_dim, head_dim))).Q.astype(np.float32)


class NormalCodes(RowFormat):
    def size(self, head_dim: int) -> int:
        return head_dim + 4  # a byte has a key's code and a value's. Two float16 scales follow

    def encode(self, rows: np.ndarray) -> np.ndarray:
        turned = rows @ rotation(rows.shape[2])
        scales = abs(turned).max(axis=2).astype(np.float16)
        scaled = turned / scales.clip(min=1e-4)[..., None]
        codes = np.searchsorted((LEVELS[1:] + LEVELS[:-1]) / 2, scaled).astype(np.uint8)
        return np.concatenate((codes[:, 0] << 4 | codes[:, 1], scales.view(np.uint8)), axis=1)

    def decode(self, codes: np.ndarray, head_dim: int) -> np.ndarray:
        pairs = codes[:, :head_dim]
        scales = codes[:, head_dim:].copy().view(np.float16)
        turned = LEVELS[np.stack((pairs >> 4, pairs & 15), axis=1)] * scales[..., None]
        return turned @ rotation(head_dim).T


@dataclass(eq=False)
class FourBits(Paged):
    """Keeps every token, in about a quarter of the bytes."""

    row_format = NormalCodes()
