"""Reads a safetensors header to tell what the file holds. This needs no torch, and works on a truncated file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

KV_CACHE_FORMAT = "kvchat-kv-cache"
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_header(path: Path) -> Any:
    """None if the file has none that can be read."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    with suppress(ValueError, RecursionError):
        return json.loads(header)
    return None


def is_kv_cache(path: Path) -> bool:
    with suppress(TypeError, KeyError):
        return bool(read_header(path)["__metadata__"]["format"] == KV_CACHE_FORMAT)
    return False
