"""Tokens that a checkpoint forbids."""

from dataclasses import dataclass

import numpy as np

from .constraints.mask import Mask


@dataclass(frozen=True)
class Bans:
    vocab_size: int
    always: list[int]
    at_first: list[int]  # as a reply's first token
    phrases: list[list[int]]  # the last token of each is forbidden after the others

    def allowed_after(self, tokens: list[int], is_first: bool) -> Mask | None:
        """The tokens that may come next, or None if none is banned."""
        banned = list(self.always)
        if is_first:
            banned += self.at_first
        for *before, last in self.phrases:
            if tokens[len(tokens) - len(before) :] == before:
                banned.append(last)
        if not banned:
            return None
        allowed = np.ones(self.vocab_size, dtype=np.bool_)
        allowed[[token for token in banned if token < self.vocab_size]] = False
        return Mask.of(allowed)
