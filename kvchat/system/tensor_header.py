"""Whose a safetensors file is, by its own header. It needs no torch, and a file that was cut short still tells."""

import json
from contextlib import suppress
from pathlib import Path

KV_CACHE_FORMAT = "kvchat-kv-cache"
_MAX_HEADER_BYTES = 100_000  # ours have under a thousand


def is_kv_cache(path: Path) -> bool:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _MAX_HEADER_BYTES))
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return bool(json.loads(header)["__metadata__"]["format"] == KV_CACHE_FORMAT)
    return False
