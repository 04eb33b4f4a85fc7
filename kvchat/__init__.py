"""Chat and completion for Llama-family checkpoints, with a pluggable KV cache.

engine = kvchat.load("HuggingFaceTB/SmolLM2-360M-Instruct")
print(engine.complete("Why is the sky blue?").text)
"""

from typing import TYPE_CHECKING

from kvchat.core.errors import CacheFullError, KvchatError, ModelError, UsageError
from kvchat.core.lazy import importer

if TYPE_CHECKING:
    from kvchat.api.completion import Completion, Delta, TopLogprob
    from kvchat.api.conversation import Conversation
    from kvchat.api.engine import Engine
    from kvchat.api.loader import load
    from kvchat.api.stream import Stream
    from kvchat.api.transcript import Transcript
    from kvchat.generation.options import Options
    from kvchat.text.call_stream import CallDelta
    from kvchat.text.calls import ToolCall
else:
    _HOMES = {
        "kvchat.api.completion": "Completion Delta TopLogprob",
        "kvchat.api.conversation": "Conversation",
        "kvchat.api.engine": "Engine",
        "kvchat.api.loader": "load",
        "kvchat.api.stream": "Stream",
        "kvchat.api.transcript": "Transcript",
        "kvchat.generation.options": "Options",
        "kvchat.text.call_stream": "CallDelta",
        "kvchat.text.calls": "ToolCall",
    }
    __getattr__ = importer(__name__, _HOMES)

__all__ = [
    "CacheFullError",
    "CallDelta",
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
