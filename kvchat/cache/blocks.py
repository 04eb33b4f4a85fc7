"""A text as a chain of blocks, each named and encrypted by a digest of all tokens up to its end.

A block's file is a random nonce, then AES-256-GCM of its rows: for each layer in order, its `LayerRows` as they lie in
memory. The file's name and the key are different digests of one secret, which is never stored.
"""

import hashlib
import os
from array import array
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvchat.system.block_store import Name
from kvchat_weights.arrays import Numpy

from .snapshot import LayerRows

BLOCK = 32  # tokens. What follows a text's last whole block is computed again
_NONCE_BYTES = 12
OVERHEAD = _NONCE_BYTES + 16  # with the tag


class Block(NamedTuple):
    place: int
    secret: bytes

    @property
    def name(self) -> Name:
        return Name(_digest(self.secret, b"name").hex()[:32], self.place)

    @property
    def _key(self) -> bytes:
        return _digest(self.secret, b"key")

    def seal(self, layers: dict[int, LayerRows]) -> bytes:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(_NONCE_BYTES)
        rows = b"".join(part.view(np.uint8).data for part in _parts(layers))
        return nonce + AESGCM(self._key).encrypt(nonce, rows, None)

    def unseal(self, sealed: bytes, layers: dict[int, LayerRows]) -> bool:
        """Fills the layers' arrays, unless the file is damaged."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        with suppress(InvalidTag, ValueError):
            rows = AESGCM(self._key).decrypt(sealed[:_NONCE_BYTES], memoryview(sealed)[_NONCE_BYTES:], None)
            offset = 0
            for part in _parts(layers):
                part[:] = np.frombuffer(rows, part.dtype, part.size, offset).reshape(part.shape)
                offset += part.nbytes
            return True
        return False


class Filled(NamedTuple):
    """What the store is given to write."""

    block: Block
    layers: dict[int, LayerRows]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in _parts(self.layers))

    def sealed(self) -> bytes:
        return self.block.seal(self.layers)


class Chain:
    """It hashes only as far as it is asked."""

    def __init__(self, conditions: str, tokens: list[int]) -> None:
        self.tokens = tokens
        self._digests = [hashlib.sha256(conditions.encode()).digest()]

    def block(self, place: int, author: str) -> Block:
        while (hashed := len(self._digests) - 1) <= place:
            tokens = array("q", self.tokens[hashed * BLOCK : (hashed + 1) * BLOCK])
            self._digests.append(_digest(self._digests[-1], b"tokens" + tokens.tobytes()))
        return Block(place, _digest(self._digests[place + 1], b"author" + author.encode()))


def _digest(secret: bytes, message: bytes) -> bytes:
    return hashlib.blake2b(message, key=secret, digest_size=32).digest()


def _parts(layers: dict[int, LayerRows]) -> list[Numpy]:
    return [part for _, rows in sorted(layers.items()) for part in rows if part is not None]
