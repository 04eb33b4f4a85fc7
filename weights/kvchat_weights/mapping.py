"""The tensors of a safetensors file, mapped as numpy arrays. The library's own are copies, and lack bfloat16."""

import json
import math
import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

from .arrays import BF16, Numpy
from .files import utf8_name

DTYPES = {
    "BF16": BF16,
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "I64": np.dtype(np.int64),
}


class Stored(NamedTuple):
    path: Path
    dtype: str  # as the format spells it
    shape: tuple[int, ...]
    offset: int  # in the file

    def map(self) -> Numpy:
        """Its pages leave this process with the array. Writing to it changes no file."""
        dtype = DTYPES[self.dtype]
        size = math.prod(self.shape) * dtype.itemsize
        if not size:
            return np.empty(self.shape, dtype)
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            block = mmap.mmap(file.fileno(), lead + size, offset=self.offset - lead, access=mmap.ACCESS_COPY)
        array = np.frombuffer(block, dtype, offset=lead).reshape(self.shape)
        return array.copy() if self.offset % dtype.itemsize else array  # early files were not aligned


def list_tensors(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """A file's tensors and labels. Raises OSError or SafetensorError."""
    with utf8_name(path) as name, safe_open(name, "numpy") as checked:
        labels = dict(checked.metadata() or {})
    # The library has checked the header against the file, but does not tell the offsets.
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, fields in sorted(header.items()):
        tensors[name] = Stored(path, fields["dtype"], tuple(fields["shape"]), 8 + length + fields["data_offsets"][0])
    return tensors, labels
