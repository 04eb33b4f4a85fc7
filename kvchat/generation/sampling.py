"""Picks the next token, on the device that holds the logits.

The order is transformers': penalties and the mask, temperature, top-k, top-p, min-p. Each reply
draws from a generator of its own, one number a token, so its draws never depend on its neighbours.
The native back end has a kernel for all that follows the mask; elsewhere it is torch.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvchat.backends.base import SampleKernel
from kvchat.core.errors import UsageError

from .options import Options

Array = Any  # a torch tensor, or a numpy array for the native kernel
Mask = NDArray[np.bool_]  # [vocab], true for the tokens that may come next


class Rule(NamedTuple):
    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float


@dataclass
class Penalties:
    """Lowers the logits of tokens that have occurred."""

    prompt_ids: Sequence[int]
    repetition: float = 1  # transformers': scales those of the prompt and the reply
    frequency: float = 0  # OpenAI's: subtracted for each time that the reply has the token
    presence: float = 0  # OpenAI's: subtracted once if it has

    def __post_init__(self) -> None:
        self._in_prompt: Array = None  # bool [vocab]
        self._in_reply: Array = None  # counts [vocab]

    def apply(self, logits: Array) -> Array:
        if self.repetition == 1 and not self.frequency and not self.presence:
            return logits
        library = _library(logits)
        if self._in_reply is None:
            self._in_reply = library.zeros_like(logits)
            self._in_prompt = library.zeros_like(logits, dtype=bool)
            self._in_prompt[list(self.prompt_ids)] = True
        present = self._in_reply > 0
        if self.repetition != 1:
            lowered = library.where(logits > 0, logits / self.repetition, logits * self.repetition)
            logits = library.where(self._in_prompt | present, lowered, logits)
        if self.frequency or self.presence:
            logits = library.where(present, logits - self._in_reply * self.frequency - self.presence, logits)
        return logits

    def count(self, token: int | Tensor) -> None:
        if self._in_reply is not None:
            self._in_reply[token] += 1


def _library(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


class Sampler:
    def __init__(
        self,
        options: Options,
        prompt_ids: Sequence[int],
        sample: int = 0,
        frequency_penalty: float = 0,
        presence_penalty: float = 0,
    ) -> None:
        temperature = min(options.temperature or 0, 1e30)  # the kernel's floats reach no further
        self._rule = Rule(
            temperature=temperature if temperature >= 1e-6 else 0,
            top_k=min(options.top_k or 0, 2**31 - 1),
            top_p=options.top_p or 1,
            min_p=options.min_p or 0,
        )
        self._penalties = Penalties(prompt_ids, options.repetition_penalty or 1, frequency_penalty, presence_penalty)
        self._random = random.Random(None if options.seed is None else f"{options.seed}/{sample}")

    def choose(self, logits: Tensor, allowed: Mask | None = None) -> Tensor:
        """The token and its log-probability before any penalty or mask, [2], still on the device."""
        scores = self._scores(logits, allowed)
        token = _draw_token(scores, self._rule, self._draw())
        self._penalties.count(token)
        return torch.cat((token, logits.log_softmax(0)[token]))

    def choose_with(
        self, kernel: SampleKernel, logits: NDArray[np.float32], allowed: Mask | None = None
    ) -> tuple[int, float]:
        token, logprob = kernel(logits, self._scores(logits, allowed), *self._rule, self._draw())
        self._penalties.count(token)
        return token, logprob

    def _draw(self) -> float:
        """In (0, 1], so that the first running total to reach it belongs to a token with some weight."""
        return 1 - self._random.random()

    def _scores(self, logits: Array, allowed: Mask | None) -> Array:
        scores = self._penalties.apply(logits)
        if allowed is None:
            return scores
        if not allowed.any():
            raise UsageError("The mask allows no token. Loosen the constraint.")
        library = _library(logits)
        return library.where(library.asarray(allowed, device=logits.device), scores, -math.inf)


def _draw_token(scores: Tensor, rule: Rule, draw: float) -> Tensor:
    """[1]. No shape depends on a value, so a GPU is never waited for."""
    if not rule.temperature:
        return scores.argmax()[None]
    tokens = torch.arange(len(scores), device=scores.device)
    if 0 < rule.top_k < len(scores):
        tokens = scores.topk(rule.top_k).indices.sort().values
        scores = scores[tokens]
    weights = ((scores - scores.max()) / rule.temperature).exp()  # relative to the likeliest
    if rule.top_p < 1:
        weights, order = weights.sort(descending=True, stable=True)
        tokens = tokens[order]
        likelier = weights.cumsum(0) - weights
        weights = weights * (likelier < rule.top_p * weights.sum())
    if rule.min_p:
        weights = weights * (weights >= rule.min_p)
    totals = weights.cumsum(0)
    return tokens[torch.searchsorted(totals[:-1], totals[-1:] * draw)]


def draw(
    samplers: list[Sampler], logits: Tensor, kernel: SampleKernel | None, masks: Sequence[Mask | None] | None = None
) -> list[tuple[int, float]]:
    """A token and its log-probability for each row. A GPU's come to the host in one synchronisation.

    Where a row's logits are not finite, neither is its log-probability.
    """
    masks = masks or [None] * len(samplers)
    if kernel:
        return [sampler.choose_with(kernel, row, mask) for sampler, row, mask in zip(samplers, logits.numpy(), masks)]
    chosen = [sampler.choose(row, mask) for sampler, row, mask in zip(samplers, logits, masks)]
    return [(int(token), logprob) for token, logprob in torch.stack(chosen).tolist()]
