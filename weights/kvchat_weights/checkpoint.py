"""Finds a checkpoint and checks all of it, before any weight is loaded."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from . import downloads, fetching, hub
from .blocks import MXFP4_IN_PAIRS
from .config import Config
from .families import FAMILIES, quantization_of, text_config
from .fields import Fields
from .files import (
    CheckpointError,
    InconsistentError,
    damaged,
    has_safetensors,
    listed,
    read_json,
    require_content,
    require_files,
    shard_names,
    unreadable,
    weight_map,
)
from .gguf.config import config_of, generation_of
from .gguf.header import is_gguf, read_header
from .gguf.names import models_among
from .gguf.tensors import layout_of, weights_of
from .gguf.vocabulary import Vocabulary, vocabulary_of
from .layout import TensorLayout, expert_in
from .mapping import AnyStored, SplitBlocks, Stored, list_tensors
from .parsing import parse_config
from .shapes import expected_shapes, parameter_count
from .tensors import Tensors

# rotary_emb holds, in old checkpoints, frequencies that the config implies anyway. mtp guesses ahead.
_UNUSED_MODULES = frozenset(
    (
        "rotary_emb",
        "mtp",
        "vision_tower",
        "multi_modal_projector",
        "visual",
        "audio_tower",
        "embed_vision",
        "embed_audio",
    )
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Config
    tensors: Tensors
    generation: dict[str, Any]  # generation_config.json, or else config.json
    eos_ids: frozenset[int]  # from both config files; the tokenizer may know another
    # A GGUF file holds everything. Nothing else in its folder belongs to it.
    file: Path | None = None
    vocabulary: Vocabulary | None = None

    @property
    def short_name(self) -> str:
        return self.file.stem if self.file else Path(self.name).resolve().name

    @property
    def is_quantized(self) -> bool:
        """Whether someone has chosen each matrix's type. In safetensors only the experts come quantised."""
        return self.tensors.has_blocks and self.file is not None

    def at_context(self, context: int) -> "Checkpoint":
        return replace(self, config=self.config.at_context(context))


def read_config(folder: Path, name: str) -> Config:
    return parse_config(read_json(folder / "config.json"), name)


def _likely_bytes(folder: Path, config: Config) -> float:
    """That a weight takes on average, going by the config alone."""
    if not quantization_of(read_json(folder / "config.json")):
        return 2
    in_experts = sum(math.prod(shape) for name, shape in expected_shapes(config).items() if expert_in(name) is not None)
    return 2 - (2 - MXFP4_IN_PAIRS.bytes_per_weight) * in_experts / parameter_count(config)


def open_checkpoint(
    model: str, approve: Callable[[Config, float], object] = lambda config, item_bytes: None
) -> Checkpoint:
    """`model` is a folder, a GGUF file, a hub id, or a part of a downloaded model's id. See hub.parse_id().

    `approve` may raise to spare a download of safetensors that the caller could not use.
    """

    def approve_partial(folder: Path) -> None:
        config = read_config(folder, model)
        approve(config, _likely_bytes(folder, config))

    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for an unknown user)
    try:
        if not path.is_file() and not path.is_dir():
            model = downloads.full_id(model)
            path = hub.cached(model) or fetching.download(model, approve_partial)
        if path.is_file():
            return _open_gguf(path, model)
        names = [each.name for each in path.iterdir()]
        if not has_safetensors(names) and (models := models_among(names)):
            if len(models) > 1:
                raise CheckpointError(f"{model} holds {len(models)} GGUF models: {listed(models)}. Name one file.")
            return _open_gguf(path / models[0], model)
        require_files(model, names)
    except OSError as error:
        raise unreadable(model, error) from error
    return _open_safetensors(path, model)


def _open_gguf(path: Path, model: str) -> Checkpoint:
    # If a file that is named .gguf is none, read_header() reports it as damaged.
    if path.suffix.lower() != ".gguf" and not is_gguf(path):
        raise CheckpointError(f"{model} is no GGUF file. Name one, a folder with safetensors, or a hub id.")
    header = read_header(path)
    try:
        config = config_of(header, model)
        vocabulary = vocabulary_of(header, model)
        tensors = Tensors(path, weights_of(header, config), config, layout_of(config))
    except InconsistentError as error:
        raise CheckpointError(f"{error.problem}. The file is damaged or badly converted; use another copy.") from error
    return Checkpoint(model, path.parent, config, tensors, generation_of(header), vocabulary.end_ids, path, vocabulary)


def _open_safetensors(folder: Path, model: str) -> Checkpoint:
    config = read_config(folder, model)
    raw_config = read_json(folder / "config.json")
    # Older checkpoints keep these settings in config.json.
    generation = read_json(folder / "generation_config.json") or raw_config
    sources = (raw_config, text_config(raw_config, model), generation)
    eos_ids = frozenset().union(*(_eos_ids(Fields(source, model)) for source in sources))
    layout = FAMILIES[config.family].layout
    tensors = Tensors(folder, _with_usual_stacks(_list_shards(folder), layout), config, layout)
    return Checkpoint(model, folder, config, tensors, generation, eos_ids)


def _list_shards(folder: Path) -> dict[str, Stored]:
    """The language model's tensors."""
    index = weight_map(folder)
    tensors = {}
    for shard in shard_names(folder):
        path = require_content(folder / shard)
        try:
            own, _ = list_tensors(path)
        except (SafetensorError, OSError) as error:
            raise damaged(path, error) from error
        for name, stored in own.items():
            if index.get(name, shard) == shard and _UNUSED_MODULES.isdisjoint(name.split(".")):
                tensors[name.replace("language_model.", "")] = stored
    return tensors


def _with_usual_stacks(listed: dict[str, Stored], layout: TensorLayout) -> dict[str, AnyStored]:
    """Stacked experts, with the names and shapes of any other projection."""
    tensors: dict[str, AnyStored] = dict(listed)
    for name, stored in listed.items():
        stem, found, suffix = name.rpartition("_proj")
        stem += found
        if found and not suffix:
            transposed = stored._replace(shape=(*stored.shape[:1], *stored.shape[:0:-1]), is_transposed=True)
            tensors[f"{stem}.weight"] = transposed if layout.transposes_experts else stored
        elif found and suffix == "_bias":
            tensors[f"{stem}.bias"] = stored
        elif found and suffix == "_blocks":
            tensors[f"{stem}.weight"] = _split_blocks(name, stored, listed.get(f"{stem}_scales"))
            del tensors[f"{stem}_scales"]
        else:
            continue
        del tensors[name]
    return tensors


def _split_blocks(name: str, codes: Stored, exponents: Stored | None) -> SplitBlocks:
    code_bytes = MXFP4_IN_PAIRS.field_bytes[1]
    are_bytes = exponents and exponents.shape and exponents.dtype == codes.dtype == "U8"
    if not (exponents and are_bytes and codes.shape == (*exponents.shape, code_bytes)):
        raise CheckpointError(f"{name} in {codes.path} lacks scales that fit it as MXFP4. Use a complete checkpoint.")
    return SplitBlocks(exponents, codes.reshaped((*exponents.shape[:-1], exponents.shape[-1] * code_bytes)))


def _eos_ids(fields: Fields) -> frozenset[int]:
    given = fields.raw.get("eos_token_id")
    tokens = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int | None) for token in tokens):
        raise fields.invalid("eos_token_id", "a token id or a list of them")
    return frozenset(token for token in tokens if token is not None)
