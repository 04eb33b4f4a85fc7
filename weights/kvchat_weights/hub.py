"""Hub ids, and what the Hugging Face cache holds of them. A cached model needs no network."""

import re
from pathlib import Path
from typing import NamedTuple

from .files import TOKENIZERS, CheckpointError, shard_names, stays_inside
from .gguf import names as gguf_names

SHORT_COMMIT = 7  # the digits that are shown of a commit, and that suffice to name it
_ID = re.compile(r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[^:@\s]+))?(:(?P<quantization>.+))?")


class HubId(NamedTuple):
    repo: str
    revision: str = ""  # a branch, a tag or a commit
    quantization: str = ""


def parse_id(model: str) -> HubId:
    """From OWNER/REPO[@REVISION][:QUANT]."""
    found = _ID.fullmatch(model)
    if not found or found["repo"].endswith(".gguf") or not stays_inside(found["revision"] or ""):
        raise CheckpointError(
            f"There is no folder or file {model!r}, and a hub id looks like owner/name, owner/name@revision "
            "or owner/name:Q4_K_M. Check the name."
        )
    return HubId(**found.groupdict(default=""))


def repo_of(name: str) -> str:
    """Without its @REVISION and :QUANT. Unlike parse_id(), it takes any name."""
    return re.split("[@:]", name)[0]


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def folder_of(repo: str) -> Path:
    """The cache's layout is documented, and reading it spares the import of an HTTP client."""
    return cache_root() / f"models--{repo.replace('/', '--')}"


def references(repo: str) -> dict[str, str]:
    """The commit of each branch and tag, when it was last fetched."""
    folder = folder_of(repo) / "refs"
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_text(errors="replace").strip() for file in files}


def snapshots(repo: str, revision: str = "") -> list[Path]:
    """The folders that may hold it, the best first.

    Without a revision, others may stand in for `main`: any program that fetches one file of a new commit moves that.
    """
    commits = references(repo)
    on_disk = [path for path in folder_of(repo).glob("snapshots/*") if path.is_dir()]
    if revision:
        return [path for path in on_disk if _is_named(path.name, commits.get(revision, revision))]
    main = [path for path in on_disk if path.name == commits.get("main")]
    unnamed = [path for path in on_disk if path.name not in commits.values()]  # another branch may be another model
    return main + sorted(unnamed, key=lambda path: path.stat().st_mtime, reverse=True)


def _is_named(commit: str, name: str) -> bool:
    return commit == name or (len(name) >= SHORT_COMMIT and commit.startswith(name))


def cached(model: str) -> Path | None:
    """A folder or a GGUF file. Weights are fetched last, so with them a model is complete."""
    repo, revision, quantization = parse_id(model)
    if not quantization and (folder := next(filter(_is_complete, snapshots(repo, revision)), None)):
        return folder
    # Any other repository may have safetensors too, which only the hub can tell.
    if quantization or "gguf" in repo.lower():
        files = cached_gguf(repo, revision)
        return files.get(gguf_names.find(list(files), quantization) or "")
    return None


def stand_in_for_main(model: str, path: Path) -> str | None:
    """The commit that `path` is in, if `model` means `main` and that is another. `model` may be any name."""
    repo = model.partition(":")[0]
    folder = folder_of(repo) / "snapshots"
    if not path.is_relative_to(folder):  # also with an @REVISION
        return None
    commit = path.relative_to(folder).parts[0]
    return None if commit == references(repo).get("main") else commit


def _is_complete(folder: Path) -> bool:
    has_tokenizer = any((folder / name).exists() for name in TOKENIZERS)
    return has_tokenizer and all((folder / name).exists() for name in ("config.json", *shard_names(folder)))


def cached_gguf(repo: str, revision: str = "") -> dict[str, Path]:
    """The first part of each whole model. They are fetched one by one, so they may lie in several revisions."""
    worst_first = reversed(snapshots(repo, revision))
    files = {name: snapshot / name for snapshot in worst_first for name in gguf_names.models_under(snapshot)}
    return dict(sorted(files.items()))
