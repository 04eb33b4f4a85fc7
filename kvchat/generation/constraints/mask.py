"""The tokens that may come next."""

import numpy as np
from numpy.typing import NDArray


class Mask:
    """One bit for each token, lowest first, as llguidance gives it and the native kernel reads it.

    A byte for each would take as long to make and apply as the grammar takes to decide.
    """

    def __init__(self, bits: bytes | bytearray, vocab_size: int) -> None:
        self.bits = bytearray(bits)
        self.vocab_size = vocab_size

    @classmethod
    def of(cls, allowed: NDArray[np.bool_]) -> "Mask":
        return cls(np.packbits(allowed, bitorder="little").tobytes(), len(allowed))

    def __getitem__(self, token: int) -> bool:
        return bool(self.bits[token >> 3] >> (token & 7) & 1)

    def __setitem__(self, token: int, is_allowed: bool) -> None:
        if self[token] != is_allowed:
            self.bits[token >> 3] ^= 1 << (token & 7)

    def __and__(self, other: "Mask") -> "Mask":
        length = min(len(self.bits), len(other.bits))  # the rest is padding
        return Mask((self._bytes()[:length] & other._bytes()[:length]).tobytes(), self.vocab_size)

    @property
    def is_empty(self) -> bool:
        return self.bits == bytes(len(self.bits))

    def among(self, tokens: NDArray[np.intp]) -> list[int]:
        """Those of them that are allowed."""
        allowed: list[int] = tokens[self._bytes()[tokens >> 3] >> (tokens & 7) & 1 == 1].tolist()
        return allowed

    def as_bools(self) -> NDArray[np.bool_]:
        return np.unpackbits(self._bytes(), count=self.vocab_size, bitorder="little").view(np.bool_)

    def _bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.bits, dtype=np.uint8)
