"""A text as a chain of blocks, each named and encrypted by a digest of all tokens up to its end.

A block's file is a random nonce, then AES-256-GCM of its rows: for each layer in order, its `LayerRows` as they lie in
memory. The file's name and the key are different digests of one secret, which is never stored.

A compressed text, or a state of recurrent layers, is one such file, which holds the tensors of snapshot_file.py as an
.npz archive. Each GiB of that has its own nonce and tag, since the cipher takes no more than two at once.
"""

import hashlib
import io
import os
from array import array
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvchat.system.block_store import Name
from kvchat_weights.arrays import Numpy

from .snapshot import LayerRows, Snapshot
from .snapshot_file import VERSION, as_tensors, from_tensors

BLOCK = 32  # tokens. What follows a text's last whole block is computed again
_AT_ONCE = 1 << 30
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

    def seal(self, content: bytes | memoryview) -> bytes:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        sealed = []
        for start in range(0, len(content), _AT_ONCE):
            nonce = os.urandom(_NONCE_BYTES)
            sealed += [nonce, AESGCM(self._key).encrypt(nonce, memoryview(content)[start : start + _AT_ONCE], None)]
        return b"".join(sealed)

    def unseal(self, sealed: bytes) -> bytes | None:
        """None if the file is damaged."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        size = _AT_ONCE + OVERHEAD
        parts = [memoryview(sealed)[start : start + size] for start in range(0, len(sealed), size)]
        with suppress(InvalidTag, ValueError):
            cipher = AESGCM(self._key)
            return b"".join(cipher.decrypt(part[:_NONCE_BYTES], part[_NONCE_BYTES:], None) for part in parts) or None
        return None


def fill(layers: dict[int, LayerRows], rows: bytes) -> None:
    """From what a Filled block had."""
    offset = 0
    for part in _parts(layers):
        part[:] = np.frombuffer(rows, part.dtype, part.size, offset).reshape(part.shape)
        offset += part.nbytes


class Filled(NamedTuple):
    """What the store is given to write."""

    block: Block
    layers: dict[int, LayerRows]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in _parts(self.layers))

    def sealed(self) -> bytes:
        return self.block.seal(b"".join(part.view(np.uint8).data for part in _parts(self.layers)))


class Compressed(NamedTuple):
    """Likewise, for a whole snapshot."""

    block: Block
    saved: Snapshot

    @property
    def nbytes(self) -> int:
        return self.saved.nbytes

    def sealed(self) -> bytes:
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, **as_tensors(self.saved))
        return self.block.seal(archive.getbuffer())


def snapshot_in(archive: bytes) -> Snapshot:
    return from_tensors(dict(np.load(io.BytesIO(archive), allow_pickle=False)), mask="")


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

    def compressed(self, length: int, method: str) -> Block:
        """For the first tokens, as a whole."""
        whole_blocks = self.block(length // BLOCK - 1, f"version {VERSION} by {method}")
        rest = array("q", self.tokens[length - length % BLOCK : length])
        return Block(0, _digest(whole_blocks.secret, b"compressed" + rest.tobytes()))

    def state(self, length: int, author: str) -> Block:
        """Of the recurrent layers, after so many tokens. It is evicted as early as the block that it lies in."""
        return self.compressed(length, f"state by {author}")._replace(place=length // BLOCK)


def _digest(secret: bytes, message: bytes) -> bytes:
    return hashlib.blake2b(message, key=secret, digest_size=32).digest()


def _parts(layers: dict[int, LayerRows]) -> list[Numpy]:
    return [part for _, rows in sorted(layers.items()) for part in rows if part is not None]
