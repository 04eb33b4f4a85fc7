"""KVzip (Kim et al., 2025): keep what the model needs in order to repeat the text.

A cache from which the text can be repeated can also answer questions about it, so no question is needed. A row's score
is the most attention that it gets during the repetition. A few heads do most of the looking up, and the rest need next
to nothing. So all heads share one budget.

The paper asks for the repetition in words, after the whole text. Here a few tokens from before the stretch are the
cue, which suits any tokenizer, and a second repetition after a gap stands for the text that is still to come.
"""

from dataclasses import dataclass
from typing import Any

from kvchat.plugin import CompressingStrategy, Held

__all__ = ["KVzip"]

CUE = 8  # tokens


@dataclass(eq=False)
class KVzip(CompressingStrategy):
    """Keeps the share of a long text that the model needs to repeat it."""

    name = "kvzip"
    places_by_position = True

    def trial(self, tokens: list[int], start: int) -> list[int]:
        return tokens[max(start - CUE, 0) :]

    def score(self, held: Held) -> Any:
        return held.weights
