"""A checkpoint's tensors: checked against the config at once, and read one at a time."""

import hashlib
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .arrays import Numpy, as_tensor, convert
from .blocks import BLOCK_TYPES, Blocks, BlockType
from .config import Config
from .files import CheckpointError, InconsistentError, damaged
from .layout import TensorLayout, expert_in
from .mapping import Stored
from .shapes import EMBEDDING, HEAD, expected_shapes

if TYPE_CHECKING:
    from torch import Tensor

_FLOAT_TYPES = ("BF16", "F16", "F32")
_ALL = slice(None)
_MISMATCH = "Check that the config belongs to these weights."


class _Place(NamedTuple):
    """Where one of Llama's tensors lies within a stored one."""

    stored_name: str
    rows: range


def _places(
    config: Config, layout: TensorLayout, stored: dict[str, Stored]
) -> tuple[dict[str, _Place], dict[str, tuple[int, ...]]]:
    """Where each tensor should be, and the shapes that the stored ones then have."""
    places = {}
    stored_shapes: dict[str, tuple[int, ...]] = {}
    experts: dict[str, set[int | None]] = {}
    for name, (rows, *columns) in expected_shapes(config).items():
        stored_name = layout.stored_name(name, stored)
        first = stored_shapes.get(stored_name, (0,))[0]
        places[name] = _Place(stored_name, range(first, first + rows))
        stored_shapes[stored_name] = (first + rows, *columns)
        experts.setdefault(stored_name, set()).add(expert_in(name))
    for stored_name, (rows, *columns) in stored_shapes.items():
        own = experts[stored_name]
        if None not in own and stored_name in stored and len(stored[stored_name].shape) == 3:
            stored_shapes[stored_name] = (len(own), rows // len(own), *columns)
    return places, stored_shapes


class Tensors:
    """Under Llama's names and in its arrangement, however they are stored."""

    def __init__(self, source: Path, stored: dict[str, Stored], config: Config, layout: TensorLayout) -> None:
        self._places, shapes = _places(config, layout, stored)
        stored = {name: _checked(name, tensor, shapes.get(name)) for name, tensor in stored.items()}
        self._stored = dict(stored)
        if config.tied:
            embedding, head = (self._places[name].stored_name for name in (EMBEDDING, HEAD))
            for name, twin in ((embedding, head), (head, embedding)):
                if twin in stored:
                    self._stored.setdefault(name, stored[twin])
        if missing := sorted(shapes.keys() - self._stored.keys()):
            problem = f"{source} lacks the tensor {missing[0]} ({len(missing)} missing in all)"
            raise InconsistentError(problem, _MISMATCH)
        self._refuse_unlike_experts(source)
        self._config = config
        self._attention_layers = config.attention_layers
        self._layout = layout
        matrices = [tensor for tensor in stored.values() if len(tensor.shape) > 1]
        self.has_blocks = any(tensor.dtype in BLOCK_TYPES for tensor in matrices)
        # The bytes that one weight takes, on average.
        self.item_bytes = sum(each.nbytes for each in matrices) / sum(math.prod(each.shape) for each in matrices)
        self.files = sorted({path.resolve() for path in {tensor.path for tensor in stored.values()}})
        self.stamp = self.current_stamp()  # of the files that were opened

    def _refuse_unlike_experts(self, source: Path) -> None:
        """A GPU multiplies all experts of a layer in one kernel."""
        for name in self._places:
            expert = expert_in(name)
            if expert and self.block_type(name) != self.block_type(name.replace(f".experts.{expert}.", ".experts.0.")):
                raise CheckpointError(f"The experts of one layer in {source} differ in type. Convert the model again.")

    @property
    def arrangement(self) -> str:
        """What the config has a say in, as rows are read: how many of a head's rows RoPE turns, if not all."""
        ropes = [mixer.rope for mixer in self._attention_layers.values()]
        return " ".join(str(rope.dims) for rope in ropes if rope and rope.dims)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def _holder(self, name: str) -> Stored:
        return self._stored[self._places[name].stored_name]

    def _rows(self, name: str, rows: slice) -> Numpy:
        """As they are stored: numbers, or the bytes of blocks."""
        own, order = self._stored_rows(name)
        try:
            array = self._holder(name).rows(own).map()
        except (OSError, ValueError) as error:  # the file has changed since it was checked
            raise damaged(self._holder(name).path, error) from error
        return array[rows if order is None else order[rows]]

    def _stored_rows(self, name: str) -> tuple[range, Numpy | None]:
        """The rows that it lies among, and which of these are its own, in order. None: all, as they are."""
        rows = self._places[name].rows
        found = re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.(q_proj|gate_proj|k_proj|[qk]_norm)\.\w+", name)
        if not found:
            return rows, None
        mixer = self._attention_layers[int(found[1])]
        is_gate = found[2] == "gate_proj"
        rotated_dims = (mixer.rope and mixer.rope.dims) or mixer.head_dim
        within_head = None if is_gate else self._layout.head_order(mixer.head_dim, rotated_dims)
        by_head = np.arange(len(rows)).reshape(-1, mixer.head_dim)
        if mixer.is_gated and found[2] in ("q_proj", "gate_proj"):  # each head's queries are followed by its gates
            start = rows.start - is_gate * len(rows)
            rows = range(start, start + 2 * len(rows))
            by_head = np.arange(len(rows)).reshape(-1, 2, mixer.head_dim)[:, int(is_gate)]
        elif within_head is None:
            return rows, None
        return rows, (by_head if within_head is None else by_head[:, within_head]).flatten()

    def block_type(self, name: str) -> BlockType | None:
        """None for plain numbers."""
        return BLOCK_TYPES.get(self._holder(name).dtype)

    def blocks(self, name: str, rows: slice = _ALL) -> Blocks:
        return BLOCK_TYPES[self._holder(name).dtype].decode(self._rows(name, rows))

    def mapped(self, name: str, rows: slice = _ALL, columns: slice = _ALL) -> Numpy:
        array = self.blocks(name, rows).values() if self.block_type(name) else self._rows(name, rows)
        if self._layout.norms_lack_one and name.endswith("norm.weight") and "linear_attn" not in name:
            return convert(array, np.float32) + 1
        return array if array.ndim == 1 else array[:, columns]

    def floats(self, name: str, rows: slice = _ALL) -> Numpy:
        """A copy, in float32."""
        return convert(self.mapped(name, rows), np.float32).copy()

    def decay_rates(self, name: str) -> Numpy:
        """-exp(A_log), of a delta net."""
        stored = self.floats(name)
        return -np.exp(stored) if self._layout.rates_are_logs else stored

    def read(self, name: str) -> "Tensor":
        return as_tensor(self.mapped(name))

    def head_is_embedding(self, rows: slice = _ALL) -> bool:
        """A stored head that differs overrules tie_word_embeddings, as in transformers."""
        if self._holder(HEAD) == self._holder(EMBEDDING):
            return True
        if not self._config.tied:
            return False
        head = self.mapped(HEAD, rows)
        embedding = self.mapped(EMBEDDING, rows)
        pieces = (slice(start, start + 1024) for start in range(0, len(head), 1024))
        return all(
            np.array_equal(convert(head[piece], np.float32), convert(embedding[piece], np.float32)) for piece in pieces
        )

    def current_stamp(self) -> str:
        """Changes whenever a file of weights does, without reading it; but also with its mode or owner."""
        stamps = []
        for path in self.files:
            stat = path.stat()
            stamps.append((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]


def _checked(name: str, stored: Stored, expected: tuple[int, ...] | None) -> Stored:
    """With the expected shape. Formats differ in the axes of length 1 that they keep."""
    path, dtype, shape, _ = stored
    if expected is None:
        raise CheckpointError(
            f"{path} holds the tensor {name}, which its config does not explain. Use a checkpoint without it."
        )
    if dtype not in _FLOAT_TYPES and not (dtype in BLOCK_TYPES and len(shape) > 1):
        raise CheckpointError(f"{name} in {path} is stored as {dtype}. Use a bf16, fp16 or fp32 checkpoint.")
    if [size for size in shape if size != 1] != [size for size in expected if size != 1]:
        problem = f"{name} in {path} has the shape {list(shape)}, but the config implies {list(expected)}"
        raise InconsistentError(problem, _MISMATCH)
    return stored._replace(shape=expected)
