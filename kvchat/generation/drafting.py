"""Speculative decoding: guess the next few tokens, so that one step can check them all.

A guess is kept only if it is the very token that the sampler picks there anyway. So drafting changes
neither the distribution nor, rounding aside, the reply that a seed gives.
"""

import math
from abc import ABC, abstractmethod

from kvchat.cache.strategy import Strategy, common_prefix

MOST_DRAFTED = 5  # with the token before them, one register tile of the native kernels
WORTH_CHECKING = 0.3  # the chance of acceptance at which one more row costs what it saves


class Drafter(ABC):
    def __init__(self) -> None:
        self._accepted, self._checked = 1.0, 2.0  # decaying counts

    @property
    def acceptance(self) -> float:
        return min(max(self._accepted / self._checked, 0.01), 0.99)

    def propose(self, tokens: list[int], room: int) -> list[int]:
        promising = max(int(math.log(WORTH_CHECKING, self.acceptance)), 1)
        return self.guess(tokens, min(promising, MOST_DRAFTED, room)) if room else []

    def learn(self, proposed: int, accepted: int) -> None:
        if proposed:
            self._accepted = 0.8 * self._accepted + accepted
            self._checked = 0.8 * self._checked + min(accepted + 1, proposed)

    @abstractmethod
    def guess(self, tokens: list[int], most: int) -> list[int]: ...


class Lookup(Drafter):
    """Guesses that the last few tokens go on as they did the last time."""

    def __init__(self) -> None:
        super().__init__()
        self._tokens: list[int] = []
        self._text = ""  # a character for each token, so that str.rfind does the search

    def guess(self, tokens: list[int], most: int) -> list[int]:
        known = common_prefix(self._tokens, tokens)
        self._tokens, self._text = tokens, self._text[:known] + "".join(map(chr, tokens[known:]))
        for length in (12, 6, 3, 2) if self.acceptance > 0.6 else (12, 6, 3):
            if (found := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                return tokens[found + length : found + length + most]
        return []


class ModelDrafter(Drafter):
    """A smaller model with the same tokenizer continues greedily, for as long as it is confident."""

    def __init__(self, strategy: Strategy, target_vocab: int) -> None:
        super().__init__()
        self._strategy, self._sequence, self._target_vocab = strategy, strategy.open(), target_vocab

    def guess(self, tokens: list[int], most: int) -> list[int]:
        strategy, sequence = self._strategy, self._sequence
        strategy.truncate(sequence, common_prefix(sequence.tokens, tokens[:-1]))
        pending, drafts, confidence = tokens[len(sequence) :], list[int](), 1.0
        if max(pending) >= strategy.model.config.vocab_size:  # vocabularies are padded differently
            return []
        while len(drafts) < min(most, strategy.context - len(tokens)) and confidence > WORTH_CHECKING:
            chance, token = strategy.prefill([sequence], [pending])[0, : self._target_vocab].softmax(0).max(0)
            pending, confidence = [int(token)], confidence * float(chance) ** 0.5  # its doubt overstates the risk
            drafts += pending
        return drafts
