"""The keys and the tensors that a GGUF file lists. The gguf package's reader takes seconds over a vocabulary."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

from ..blocks import BLOCK_TYPES
from ..files import CheckpointError, damaged, require_content
from ..mapping import Stored
from .names import parts_of

MAGIC = b"GGUF"
TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
}  # fmt: skip
READABLE_TYPES = ("F32", "F16", "BF16", *BLOCK_TYPES)

_NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # struct's
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
# Far beyond any real file, yet small enough that a damaged one is found out at once.
_MAX_HEADER_BYTES = 1 << 26
_MAX_ENTRIES = 1 << 15
_MAX_ELEMENTS = 1 << 21


class Header(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Stored]

    def keys_under(self, prefix: str) -> dict[str, Any]:
        """The keys that begin with the prefix, without it."""
        return {key.removeprefix(prefix): value for key, value in self.keys.items() if key.startswith(prefix)}


class _Reader:
    """Raises ValueError, or struct.error at the end of the bytes."""

    def __init__(self, content: mmap.mmap) -> None:
        self._content = content
        self.position = len(MAGIC)

    def numbers(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        self.position += layout.size
        return list(layout.unpack_from(self._content, self.position - layout.size))

    def whole(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def count(self, what: str, most: int, code: str = "Q") -> int:
        count = self.whole(code)
        if count > most:
            raise ValueError(f"it claims {count:,} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        """Most of a header is read here, so the loop uses local variables for speed."""
        content = self._content
        size = len(content)
        stop = self.position
        strings = []
        for _ in range(count):
            start = stop + _LENGTH.size
            stop = start + _LENGTH.unpack_from(content, stop)[0]
            if stop > size:
                raise ValueError(f"it claims a text of {stop - start:,} bytes")
            strings.append(content[start:stop].decode())
        self.position = stop
        return strings

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _NUMBER_CODES:
            raise ValueError(f"a key has the type {kind}")
        return self.numbers(_NUMBER_CODES[kind], count)

    def key(self) -> tuple[str, Any]:
        (name,) = self.strings(1)
        kind = self.whole("I")
        if kind != _ARRAY:
            return name, self._values(kind, 1)[0]
        kind = self.whole("I")
        return name, self._values(kind, self.count("elements in a list", _MAX_ELEMENTS))

    def tensor(self, path: Path) -> tuple[str, Stored]:
        """Its offset counts from the start of the data."""
        (name,) = self.strings(1)
        sizes = self.numbers("Q", self.count("dimensions", 4, code="I"))
        kind = self.whole("I")
        return name, Stored(path, TYPE_NAMES.get(kind, f"type {kind}"), tuple(reversed(sizes)), self.whole("Q"))


def is_gguf(path: Path) -> bool:
    with require_content(path).open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_header(path: Path) -> Header:
    """The header of a whole model. If that is split over several files, `path` may be any of them."""
    own = _read_part(path)
    count = own.keys.get("split.count")
    if count in (None, 0, 1):
        return own
    paths = [path.with_name(name) for name in parts_of(path.name)]
    if len(paths) != count:
        raise CheckpointError(
            f"{path} is one of {count!r:.20} parts, but its name does not say which. "
            "Restore the names, which end as in -00001-of-00003.gguf."
        )
    parts = [own if each == path else _read_part(each) for each in paths]
    tensors: dict[str, Stored] = {}
    for number, (each, part) in enumerate(zip(paths, parts)):
        if part.keys.get("split.no") != number or part.tensors.keys() & tensors.keys():
            raise damaged(each, f"it is not part {number + 1} of this model")
        tensors |= part.tensors
    return Header(parts[0].keys, tensors)


def _read_part(path: Path) -> Header:
    if not is_gguf(path):
        raise damaged(path, "it does not begin as a GGUF file does")
    size = path.stat().st_size
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), min(size, _MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as content,
    ):
        try:
            return _parse(_Reader(content), path, size)
        except struct.error as error:
            raise damaged(path, "its header does not end") from error
        except UnicodeDecodeError as error:
            raise damaged(path, "a text in its header is not UTF-8") from error
        except ValueError as error:
            raise damaged(path, error) from error


def _parse(reader: _Reader, path: Path, size: int) -> Header:
    version = reader.whole("I")
    if version not in (2, 3):
        kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version} of"
        raise CheckpointError(f"{path} is {kind} GGUF. Use a little-endian file of version 2 or 3.")
    tensor_count = reader.count("tensors", _MAX_ENTRIES)
    key_count = reader.count("keys", _MAX_ENTRIES)
    keys = dict(reader.key() for _ in range(key_count))
    listed = dict(reader.tensor(path) for _ in range(tensor_count))
    if len(keys) < key_count or len(listed) < tensor_count:
        raise ValueError("a name occurs twice")
    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.20}")

    data_start = reader.position + -reader.position % alignment
    tensors = {name: each._replace(offset=data_start + each.offset) for name, each in listed.items()}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.dtype not in READABLE_TYPES:  # config_of() refuses it, after checking the architecture
            continue
        block = BLOCK_TYPES[tensor.dtype].weights if tensor.dtype in BLOCK_TYPES else 1
        if not tensor.shape or not all(tensor.shape) or tensor.shape[-1] % block:
            raise ValueError(f"{name:.80} has the shape {list(tensor.shape)}")
        if tensor.offset < end or (tensor.offset - data_start) % alignment:
            raise ValueError(f"{name:.80} is misplaced")
        end = tensor.offset + tensor.nbytes
    if end > size:
        raise ValueError(f"it has {size:,} of {end:,} bytes")
    return Header(keys, tensors)
