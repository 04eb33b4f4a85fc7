"""StreamingLLM (Xiao et al., 2023): keep the first few tokens and the newest, and nothing between.

Softmax must put its weight somewhere, so models learn to park it on the first tokens. A plain sliding
window drops these "attention sinks", and the model falls apart. With them it goes on without end.

    text    S S a b c d e f g h
    cache   S S         e f g h
    seen            S S e f g h      the sinks move up, so the model sees no gap
"""

from dataclasses import dataclass
from typing import Any

from kvchat.plugin import ForgettingStrategy, Held

__all__ = ["Streaming"]


@dataclass(eq=False)
class Streaming(ForgettingStrategy):
    """Forgets the oldest tokens, apart from the first few."""

    name = "streaming"
    places_by_position = True

    @property
    def reach(self) -> int:
        """The paper counts positions within the cache, not within the text."""
        return self.capacity

    def score(self, held: Held) -> Any:
        return held.indices
