"""Checkpoints from the Hugging Face hub: only the files needed, and no network once they are cached."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from .files import METADATA, TOKENIZERS, CheckpointError, has_safetensors, require_files, shard_names
from .gguf import names as gguf_names


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def folder_of(repo: str) -> Path:
    """The cache's layout is documented, and reading it spares the import of an HTTP client."""
    return cache_root() / f"models--{repo.replace('/', '--')}"


def main_snapshot(repo: str) -> Path | None:
    reference = folder_of(repo) / "refs/main"
    if not reference.is_file():
        return None
    snapshot = folder_of(repo) / "snapshots" / reference.read_text(errors="replace").strip()
    return snapshot if snapshot.is_dir() else None


def cached(model: str) -> Path | None:
    """A folder or a GGUF file, for OWNER/REPO[:QUANT]. Weights are fetched last, so with them a model is complete."""
    repo, colon, quantization = model.partition(":")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo) or repo.endswith(".gguf") or (colon and not quantization):
        raise CheckpointError(
            f"There is no folder or file {model!r}, and a hub id looks like owner/name or owner/name:Q4_K_M. "
            "Check the name."
        )
    if not quantization and (folder := _complete_snapshot(repo)):
        return folder
    # Any other repository may have safetensors too, which only the hub can tell.
    if quantization or "gguf" in repo.lower():
        files = cached_gguf(repo)
        return files.get(gguf_names.find(list(files), quantization) or "")
    return None


def _complete_snapshot(repo: str) -> Path | None:
    folder = main_snapshot(repo)
    if folder is None:
        return None
    has_tokenizer = any((folder / name).exists() for name in TOKENIZERS)
    complete = has_tokenizer and all((folder / name).exists() for name in ("config.json", *shard_names(folder)))
    return folder if complete else None


def cached_gguf(repo: str) -> dict[str, Path]:
    """The first part of each whole model. They are fetched one by one, so they may lie in several revisions."""
    main = main_snapshot(repo)
    snapshots = sorted(folder_of(repo).glob("snapshots/*"), key=lambda each: (each == main, each.stat().st_mtime))
    files = {name: snapshot / name for snapshot in snapshots for name in gguf_names.models_under(snapshot)}
    return dict(sorted(files.items()))


def download(model: str, approve: Callable[[Path], object]) -> Path:
    from huggingface_hub import HfApi

    repo, _, quantization = model.partition(":")
    with _explained(model):
        names = HfApi().list_repo_files(repo)
    gguf_models = gguf_names.models_among(names)
    if quantization or (gguf_models and not has_safetensors(names)):
        first = gguf_names.choose(repo, gguf_models, quantization)
        paths = [_fetch_weights(repo, name) for name in gguf_names.parts_of(first)]
        return paths[0]

    require_files(repo, names)
    folder = _fetch(repo, "config.json").parent
    approve(folder)
    tokenizer = next(name for name in TOKENIZERS if name in names)
    for name in (*METADATA[1:], tokenizer):
        if name in names:
            _fetch(repo, name)
    shards = shard_names(folder)
    if missing := [name for name in shards if name not in names]:
        raise CheckpointError(f"{repo} lacks the shard {missing[0]} that its index names. Use another copy.")
    for name in shards:
        if not (folder / name).exists():
            _fetch_weights(repo, name)
    return folder


def _fetch(repo: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with _explained(repo):
        return Path(hf_hub_download(repo, name))


def _fetch_weights(repo: str, name: str) -> Path:
    with _explained(repo):
        _download_blob(repo, name)
    return _fetch(repo, name)  # at most links the blob into the snapshot


def _download_blob(repo: str, name: str) -> None:
    """hf_hub_download starts a file afresh in every process; this carries on where the last one stopped."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.file_download import are_symlinks_supported, http_get
    from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repo, name)
    remote = get_hf_file_metadata(url)
    if not re.fullmatch(r"[0-9a-f]{64}", remote.etag or "") or remote.size is None:
        return  # without a checksum, a resumed file could not be trusted
    if not re.fullmatch(r"[0-9a-f]{40}", remote.commit_hash or ""):
        return
    in_snapshot = folder_of(repo) / "snapshots" / str(remote.commit_hash) / name
    blobs = folder_of(repo) / "blobs"
    blob = blobs / str(remote.etag)
    partial = blob.with_suffix(".kvchat.incomplete")
    for folder in (blobs, in_snapshot.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(blob.with_suffix(".kvchat.lock")):
        if blob.exists() or in_snapshot.exists():
            return
        headers = build_hf_headers()
        if not may_get_token(remote.location, asked=url):
            headers.pop("authorization", None)
        with partial.open("ab") as file:
            if file.tell() < remote.size:
                sizes: dict[str, Any] = {"resume_size": file.tell(), "expected_size": remote.size}
                http_get(remote.location, file, headers=headers, displayed_filename=name, **sizes)
        with partial.open("rb") as file:
            intact = hashlib.file_digest(file, "sha256").hexdigest() == remote.etag
        if not intact:
            partial.unlink()
            raise CheckpointError(f"{name} of {repo} arrived damaged, and was deleted. Run the command again.")
        # Where it cannot link a blob, the library would copy it.
        partial.rename(blob if are_symlinks_supported(blobs.parent.parent) else in_snapshot)
    blob.with_suffix(".kvchat.lock").unlink(missing_ok=True)


def may_get_token(location: str, asked: str) -> bool:
    """The access token goes only to the host that was asked, or to the hub itself, to which a mirror may redirect."""
    origin = urlparse(location)[:2]
    return origin in (urlparse(asked)[:2], ("https", "huggingface.co"))


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated. Request access at https://huggingface.co/{repo}, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{repo} is neither a folder nor a model on the hub. Check the spelling; if it is private, `hf auth login`."
        ) from error
    except errors.HfHubHTTPError as error:
        raise CheckpointError(
            f"The hub answered {error.response.status_code} for {repo}. Check the spelling and your access, or retry."
        ) from error
    except Exception as error:  # the HTTP client's errors share no base with the hub's
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise CheckpointError(f"Cannot store {repo}: {error.strerror}. Make room or move HF_HOME.") from error
        raise CheckpointError(
            f"{repo} is not cached, and the hub cannot be reached ({type(error).__name__}). "
            "Go online, unset HF_HUB_OFFLINE, or name a folder. A begun download resumes."
        ) from error
