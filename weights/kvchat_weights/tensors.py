"""A checkpoint's tensors: checked against the config at once, and read one at a time."""

import hashlib
import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError

from .arrays import Numpy, as_tensor, convert
from .config import Config
from .files import CheckpointError, damaged, require_content, shard_names, weight_map
from .mapping import Stored, list_tensors

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
_ALL = slice(None)


def expected_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden = config.hidden_size
    inner = config.intermediate_size
    queries = config.heads * config.head_dim
    keys = config.kv_heads * config.head_dim
    linears = {
        "self_attn.q_proj": (queries, hidden, config.qkv_bias),
        "self_attn.k_proj": (keys, hidden, config.qkv_bias),
        "self_attn.v_proj": (keys, hidden, config.qkv_bias),
        "self_attn.o_proj": (hidden, queries, config.output_bias),
        "mlp.gate_proj": (inner, hidden, config.mlp_bias),
        "mlp.up_proj": (inner, hidden, config.mlp_bias),
        "mlp.down_proj": (hidden, inner, config.mlp_bias),
    }
    layer: dict[str, tuple[int, ...]] = {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    for name, (outputs, inputs, has_bias) in linears.items():
        layer[f"{name}.weight"] = (outputs, inputs)
        if has_bias:
            layer[f"{name}.bias"] = (outputs,)
    if config.qk_norm:
        layer |= {f"self_attn.{name}_norm.weight": (config.head_dim,) for name in "qk"}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(config.layers) for name, shape in layer.items()}
    return shapes | dict.fromkeys((EMBEDDING, HEAD), (config.vocab_size, hidden)) | {"model.norm.weight": (hidden,)}


def parameter_count(config: Config) -> int:
    return sum(math.prod(shape) for name, shape in expected_shapes(config).items() if name != HEAD or not config.tied)


class Tensors:
    def __init__(self, folder: Path, config: Config) -> None:
        self._stored: dict[str, Stored] = {}
        self.item_bytes = 0
        shapes = expected_shapes(config)
        index = weight_map(folder)
        for shard in shard_names(folder):
            path = require_content(folder / shard)
            try:
                listed, _ = list_tensors(path)
            except (SafetensorError, OSError) as error:
                raise damaged(path, error) from error
            for name, stored in listed.items():
                # Old checkpoints store the frequencies, sines and cosines that the config implies.
                if index.get(name, shard) == shard and ".rotary_emb." not in name:
                    self._admit(name, stored, shapes.get(name))
        if config.tied:
            for name, twin in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
                if twin in self._stored:
                    self._stored.setdefault(name, self._stored[twin])
        if missing := sorted(shapes.keys() - self._stored.keys()):
            raise CheckpointError(
                f"{folder} lacks the tensor {missing[0]} ({len(missing)} missing in all). "
                "Check that config.json belongs to these weights."
            )
        self._may_be_tied = config.tied
        self.files = sorted({path.resolve() for path in {stored.path for stored in self._stored.values()}})
        self.stamp = self.current_stamp()  # of the files that were opened

    def _admit(self, name: str, stored: Stored, expected: tuple[int, ...] | None) -> None:
        path, dtype, shape, _ = stored
        if expected is None:
            raise CheckpointError(
                f"{path} holds the tensor {name}, which its config does not explain. Use a checkpoint without it."
            )
        if dtype not in _ITEM_BYTES:
            raise CheckpointError(f"{name} in {path} is stored as {dtype}. Use a bf16, fp16 or fp32 checkpoint.")
        if shape != expected:
            raise CheckpointError(
                f"{name} in {path} has the shape {list(shape)}, but the config implies {list(expected)}. "
                "Check that config.json belongs to these weights."
            )
        self._stored[name] = stored
        if len(shape) == 2:
            self.item_bytes = max(self.item_bytes, _ITEM_BYTES[dtype])

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def mapped(self, name: str, rows: slice = _ALL, columns: slice = _ALL) -> Numpy:
        stored = self._stored[name]
        try:
            array = stored.map()
        except (OSError, ValueError) as error:  # the file has changed since it was checked
            raise damaged(stored.path, error) from error
        return array[rows] if array.ndim == 1 else array[rows, columns]

    def floats(self, name: str, rows: slice = _ALL) -> Numpy:
        """A copy, in float32."""
        return convert(self.mapped(name, rows), np.float32).copy()

    def read(self, name: str, rows: slice = _ALL, columns: slice = _ALL) -> "Tensor":
        return as_tensor(self.mapped(name, rows, columns))

    def head_is_embedding(self, rows: slice = _ALL) -> bool:
        """A stored head that differs overrules tie_word_embeddings, as in transformers."""
        if self._stored[HEAD] == self._stored[EMBEDDING]:
            return True
        if not self._may_be_tied:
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
