"""Names a model's config in saved caches. It must never change, or they would all be computed again."""

import hashlib
from dataclasses import fields, is_dataclass
from typing import Any

from kvchat_weights import Config

_ROPE_FIELDS_OF_VERSION_1 = ("factor", "trained", "turns", "truncate", "amplitude")


def config_digest(config: Config) -> str:
    return hashlib.sha256(_spelled(config).encode()).hexdigest()[:16]


def _spelled(value: Any) -> str:
    """As repr() wrote it in version 1. A newer field is left out at its default, so that older files still match."""
    if not is_dataclass(value):
        return repr(value)
    parts = []
    for field in fields(value):
        own = getattr(value, field.name)
        if own != field.default or field.name in _ROPE_FIELDS_OF_VERSION_1:
            parts.append(f"{field.name}={_spelled(own)}")
    return f"{type(value).__name__}({', '.join(parts)})"
