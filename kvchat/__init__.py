"""Chat and completion for Llama-family checkpoints, with a pluggable KV cache.

engine = kvchat.load("HuggingFaceTB/SmolLM2-360M-Instruct")
print(engine.complete("Why is the sky blue?").text)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import CacheFullError, KvchatError, ModelError, UsageError

if TYPE_CHECKING:
    from .completion import Completion
    from .conversation import Conversation
    from .engine import Engine
    from .loader import load
    from .options import Options
    from .stream import Stream

__all__ = [
    "CacheFullError",
    "Completion",
    "Conversation",
    "Engine",
    "KvchatError",
    "ModelError",
    "Options",
    "Stream",
    "UsageError",
    "load",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Most of these import torch, which `kvchat --help` must not wait for."""
        if name not in __all__:
            raise AttributeError(f"module 'kvchat' has no attribute {name!r}")
        return getattr(import_module(f"kvchat.{'loader' if name == 'load' else name.lower()}"), name)
