"""Chat and completion for Llama-family checkpoints, with a pluggable KV cache.

engine = kvchat.load("HuggingFaceTB/SmolLM2-360M-Instruct")
print(engine.complete("Why is the sky blue?").text)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvchat.core.errors import CacheFullError, KvchatError, ModelError, UsageError

if TYPE_CHECKING:
    from kvchat.api.completion import Completion, Delta, TopLogprob
    from kvchat.api.conversation import Conversation
    from kvchat.api.engine import Engine
    from kvchat.api.loader import load
    from kvchat.api.stream import Stream
    from kvchat.api.transcript import Transcript
    from kvchat.generation.options import Options
    from kvchat.text.calls import ToolCall

__all__ = [
    "CacheFullError",
    "Completion",
    "Conversation",
    "Delta",
    "Engine",
    "KvchatError",
    "ModelError",
    "Options",
    "Stream",
    "ToolCall",
    "TopLogprob",
    "Transcript",
    "UsageError",
    "load",
]

_HOMES = {
    "Completion": "kvchat.api.completion",
    "Conversation": "kvchat.api.conversation",
    "Delta": "kvchat.api.completion",
    "Engine": "kvchat.api.engine",
    "Options": "kvchat.generation.options",
    "Stream": "kvchat.api.stream",
    "ToolCall": "kvchat.text.calls",
    "TopLogprob": "kvchat.api.completion",
    "Transcript": "kvchat.api.transcript",
    "load": "kvchat.api.loader",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These import most of kvchat, and numpy, which `kvchat --help` must not wait for."""
        if name not in _HOMES:
            raise AttributeError(f"module 'kvchat' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)
