"""Finds a checkpoint and checks all of it, before any weight is loaded."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import downloads, hub
from .config import Config, parse_config
from .fields import Fields
from .files import CheckpointError, read_json, require_files
from .tensors import Tensors


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: Config
    tensors: Tensors
    generation: dict[str, Any]  # generation_config.json, or else config.json
    eos_ids: frozenset[int]  # from both config files; the tokenizer may know another

    @property
    def short_name(self) -> str:
        return Path(self.name).resolve().name


def read_config(folder: Path, name: str) -> Config:
    return parse_config(read_json(folder / "config.json"), name)


def open_checkpoint(model: str, approve: Callable[[Config], object] = lambda config: None) -> Checkpoint:
    """`model` is a folder, a hub id, or a part of a downloaded model's id.

    `approve` may raise to spare a download of weights that the caller could not use.
    """
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for an unknown user)
    try:
        if folder.is_file():
            kind = "a GGUF file" if folder.suffix == ".gguf" else "a file"
            raise CheckpointError(f"{model} is {kind}. Name a folder with config.json and safetensors, or a hub id.")
        if not folder.is_dir():
            model = downloads.full_id(model)
            folder = hub.cached(model) or hub.download(model, lambda partial: approve(read_config(partial, model)))
        require_files(model, [path.name for path in folder.iterdir()])
    except OSError as error:
        raise CheckpointError(f"Cannot read {model}: {error.strerror}. Check the path and its permissions.") from error
    config = read_config(folder, model)
    raw_config = read_json(folder / "config.json")
    # Older checkpoints keep these settings in config.json.
    generation = read_json(folder / "generation_config.json") or raw_config
    eos_ids = _eos_ids(Fields(raw_config, model)) | _eos_ids(Fields(generation, model))
    return Checkpoint(model, folder, config, Tensors(folder, config), generation, eos_ids)


def _eos_ids(fields: Fields) -> frozenset[int]:
    given = fields.raw.get("eos_token_id")
    tokens = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int | None) for token in tokens):
        raise fields.invalid("eos_token_id", "a token id or a list of them")
    return frozenset(token for token in tokens if token is not None)
