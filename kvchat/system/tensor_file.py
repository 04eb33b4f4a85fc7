"""Safetensors files that kvchat writes for itself: atomic, labelled, and checked when they are read."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from kvchat_weights.arrays import BF16, Numpy
from kvchat_weights.mapping import DTYPES, list_tensors, map_file

from .machine import HUGE_PAGE, advise_pages
from .storage import replacing

CACHE_LINE = 64
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def _bytes_of(tensor: Numpy) -> Numpy:
    return tensor.ravel().view(np.uint8)


def _checksum(tensors: dict[str, Numpy], labels: dict[str, str]) -> str:
    """Hashes the sum of each 4 kB: this is against damage, not malice, and must keep up with memory."""
    digest = hashlib.sha256(repr(sorted(labels.items())).encode())
    for name, tensor in sorted(tensors.items()):
        data = _bytes_of(tensor)
        whole = len(data) - len(data) % 4096
        dtype = "bfloat16" if tensor.dtype == BF16 else tensor.dtype.name
        digest.update(f"{name} torch.{dtype} {list(tensor.shape)}".encode())  # stored checksums have this spelling
        digest.update(data[:whole].view(np.uint64).reshape(-1, 512).sum(1).tobytes() + data[whole:].tobytes())
    return digest.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Numpy], labels: dict[str, str]) -> None:
    """The library cannot write bfloat16 from numpy. The data starts on a cache line, as the format allows."""
    # The format allows no gaps, so tensors whose size keeps the next one aligned go first.
    in_order = sorted(tensors.items(), key=lambda item: (-math.gcd(item[1].nbytes, CACHE_LINE), item[0]))
    fields: dict[str, Any] = {"__metadata__": labels | {"checksum": _checksum(tensors, labels)}}
    offset = 0
    for name, tensor in in_order:
        offsets = [offset, offset + tensor.nbytes]
        fields[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        offset += tensor.nbytes
    header = json.dumps(fields, sort_keys=True).encode()
    header += b" " * (-(8 + len(header)) % CACHE_LINE)
    pieces = [memoryview(len(header).to_bytes(8, "little") + header)]
    pieces += [_bytes_of(tensor).data for _, tensor in in_order]
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(_in_huge_pages(pieces))


def _in_huge_pages(pieces: Iterable[memoryview]) -> Iterator[bytearray]:
    """Linux caches a file in pages as large as its writes, and kernels stream huge ones faster."""
    page = bytearray()
    for piece in pieces:
        while piece:
            room = HUGE_PAGE - len(page)
            page += piece[:room]
            piece = piece[room:]
            if len(page) == HUGE_PAGE:
                yield page
                page = bytearray()
    yield page


def read_tensors(path: Path) -> tuple[dict[str, Numpy], dict[str, str]] | None:
    """None if the file is missing or damaged."""
    try:
        stored, labels = list_tensors(path)
        block = map_file(path)
        advise_pages(block, huge=True)
        tensors = {name: each.within(block) for name, each in stored.items()}
    except (OSError, SafetensorError, ValueError, KeyError):
        return None
    return (tensors, labels) if labels.pop("checksum", None) == _checksum(tensors, labels) else None
