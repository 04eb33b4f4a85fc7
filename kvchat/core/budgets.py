"""How much disk space a kind of file may take."""

import math
import os
from contextlib import suppress

from .errors import UsageError

KV_VARIABLE = "KVCHAT_KV_BUDGET_MB"


def budget(variable: str, default_megabytes: int) -> float:
    """In bytes."""
    text = os.environ.get(variable) or str(default_megabytes)
    with suppress(ValueError):
        if 0 <= (megabytes := float(text)) < math.inf:
            return megabytes * 1e6
    raise UsageError(f"{variable} must be a number of megabytes, 0 or more; got {text!r}.")


def kv_budget() -> float:
    """Conversations' caches and the prefix cache share it."""
    return budget(KV_VARIABLE, 4000)
