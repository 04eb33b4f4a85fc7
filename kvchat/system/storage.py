"""Where kvchat keeps things, and how it writes them. KVCHAT_HOME moves all of it."""

import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def cache_folder(name: str = "") -> Path:
    """For what can be made again."""
    return _root("cache") / name


def data_folder(name: str = "") -> Path:
    """For what the user wrote."""
    return _root("data") / name


def _root(kind: str) -> Path:
    if home := os.environ.get("KVCHAT_HOME"):
        return Path(home).expanduser() / kind
    import platformdirs

    return platformdirs.user_cache_path("kvchat") if kind == "cache" else platformdirs.user_data_path("kvchat")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, that only its owner can read. It takes the place of `path` whole, or not at all."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name[:160]}~", suffix=".tmp")
    os.close(handle)
    try:
        yield Path(name)
        Path(name).chmod(0o600)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def leftovers(path: Path) -> list[Path]:
    """What a process that was killed while replacing `path` left behind."""
    return list(path.parent.glob(f".{glob.escape(path.name)}~*.tmp"))


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def size_of(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):  # another process may be clearing it
            total += file.stat().st_size if file.is_file() else 0
    return total
