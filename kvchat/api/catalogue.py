"""What kvchat knows of each downloaded model, without loading it."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from kvchat.core.errors import KvchatError, ModelError, UsageError
from kvchat.models.panel_store import stored_panels
from kvchat.models.quantization.store import stored_folders
from kvchat.system.storage import remove
from kvchat_weights import Checkpoint, CheckpointError, downloads, fetching, hub, open_checkpoint
from kvchat_weights.checkpoint import read_config
from kvchat_weights.files import listed, read_json, require_files
from kvchat_weights.gguf.names import models_under

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Downloaded:
    id: str
    family: str | None  # its config's model_type
    size_bytes: int
    runs: bool
    problem: str | None  # why it does not run
    path: str
    gguf_files: list[str]  # the first part of each whole model
    revision: str | None  # the commit of what runs, or else of what is begun


def describe(model: str) -> Downloaded:
    """With @REVISION or :QUANT after the id, `runs` and `problem` are about that."""
    repo = hub.repo_of(model)
    gguf_files = {}
    snapshot = family = problem = None
    try:
        revision = hub.parse_id(model).revision
        gguf_files = hub.cached_gguf(repo, revision)
        snapshots = hub.snapshots(repo, revision)
        snapshot = next(iter(snapshots), None)
        path = hub.cached(model) or next(iter(gguf_files.values()), None)
        if not path:
            if not revision:
                _explain_other_revisions(repo)
            _explain_incomplete(repo, snapshot)
        snapshot = next(filter(path.is_relative_to, snapshots))
        if path.is_dir():
            read_config(path, repo)  # so that a refusal names the id, and not the folder
        checkpoint = open_checkpoint(str(path))  # never asks the hub
        if checkpoint.file:
            family = checkpoint.config.family
    except CheckpointError as error:
        problem = str(error)
    except OSError as error:
        problem = f"Cannot read it: {error.strerror}. Check its permissions."
    return Downloaded(
        id=repo,
        family=family or (_family(snapshot) if snapshot else None),
        size_bytes=downloads.size_on_disk(repo),
        runs=problem is None,
        problem=problem,
        path=str(hub.folder_of(repo)),
        gguf_files=list(gguf_files),
        revision=snapshot.name if snapshot else None,
    )


def describe_all() -> list[Downloaded]:
    return list(map(describe, downloads.downloaded()))


def _family(snapshot: Path) -> str | None:
    with suppress(CheckpointError, OSError):
        family = read_json(snapshot / "config.json").get("model_type")
        return " ".join(family.split())[:40] if isinstance(family, str) else None
    return None


def _explain_other_revisions(repo: str) -> None:
    """Raises if it has a whole one."""
    for name in sorted(hub.references(repo), key=len):
        if name != "main" and downloads.is_complete(f"{repo}@{name}"):
            raise CheckpointError(f"Its main is not downloaded. Name {repo}@{name}, or fetch main with --pull.")


def _explain_incomplete(repo: str, snapshot: Path | None) -> NoReturn:
    """Raises the real problem if the model could not run even with the rest downloaded."""
    names = [path.name for path in snapshot.iterdir()] if snapshot else []
    if snapshot and "config.json" in names:
        read_config(snapshot, repo)
    if any(name.endswith((".bin", ".pth", ".pt")) or name == "adapter_config.json" for name in names):
        require_files(repo, names)
    raise CheckpointError("It is only partly downloaded. --pull fetches the rest.")


def pull(name: str) -> Downloaded:
    """Fetches what kvchat needs of it. A model that kvchat cannot run is refused before its weights."""
    try:
        repo = downloads.full_id(name)
        path = hub.cached(repo)
        if not path or hub.stand_in_for_main(repo, path):
            fetching.download(repo, approve=lambda folder: read_config(folder, repo))
    except CheckpointError as error:
        raise ModelError(str(error)) from error
    return describe(repo)


def report_stand_in(checkpoint: Checkpoint) -> None:
    if commit := hub.stand_in_for_main(checkpoint.name, checkpoint.file or checkpoint.folder):
        name = checkpoint.name
        if checkpoint.file and ":" not in name:
            name += f":{checkpoint.file.name}"
        log.warning(
            "Using revision %.7s, the newest that is whole on disk. `kvchat models --pull %s` fetches the latest.",
            commit,
            name,
        )


def require_downloaded(repo: str) -> None:
    """Deleting takes the whole id, because a part of a name could match the wrong model."""
    if repo in downloads.downloaded():
        return
    if hub.repo_of(repo) != repo:
        raise UsageError(
            "--delete removes a repository with all its GGUF files and revisions. Drop the @REVISION or :QUANT."
        )
    similar = downloads.matching(repo)
    remedy = f"Give its whole id: {listed(similar)}." if similar else "`kvchat models` lists them."
    raise UsageError(f"No downloaded model has the id {repo!r:.100}. {remedy}")


def derived_files(repo: str) -> list[Path]:
    """The quantised and the packed weights of all its revisions."""
    found: set[Path] = set()
    for snapshot in (hub.folder_of(repo) / "snapshots").glob("*"):
        for name in ("", *models_under(snapshot)):
            with suppress(CheckpointError):
                checkpoint = open_checkpoint(str(snapshot / name))
                found.update(stored_folders(checkpoint), stored_panels(checkpoint))
    return sorted(found)


def delete(repo: str) -> None:
    """Deletes the download, and the weights that kvchat has made from it."""
    try:
        for path in derived_files(repo):
            remove(path)
        downloads.delete(repo)
    except OSError as error:
        raise KvchatError(f"Cannot delete {error.filename}: {error.strerror}. Check its permissions.") from error
