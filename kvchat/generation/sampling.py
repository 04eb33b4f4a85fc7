"""Picks the next token, on the device that holds the logits.

Biases, penalties and the mask are applied here, and the back end does the rest. Each reply draws from a generator of
its own, one number a token, so its draws never depend on its neighbours.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kvchat.backends.base import AnyBackend, SampleKernels
from kvchat.backends.sampling_rule import Rule, SampleInput
from kvchat.backends.transfers import Download, upload
from kvchat.core.errors import UsageError
from kvchat_weights.arrays import Array, Either, as_numpy, as_tensor, library_of

from .constraints.mask import Mask
from .options import Options

if TYPE_CHECKING:
    from torch import Tensor

DISCOURAGEMENT = 20  # off a logit


@dataclass
class Penalties:
    """Lowers the logits of tokens that have occurred."""

    prompt_ids: Sequence[int]
    repetition: float = 1  # transformers': scales those of the prompt and the reply
    frequency: float = 0  # OpenAI's: subtracted for each time that the reply has the token
    presence: float = 0  # OpenAI's: subtracted once if it has

    def __post_init__(self) -> None:
        # In the logits' library, which the first call shows.
        self._in_prompt: Any = None  # bool [vocab]
        self._in_reply: Any = None  # counts [vocab]

    def apply(self, logits: Either) -> Either:
        if self.repetition == 1 and not self.frequency and not self.presence:
            return logits
        library = library_of(logits)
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

    def count(self, token: int) -> None:
        if self._in_reply is not None:
            self._in_reply[token : token + 1] += 1  # a slice, so that a GPU is not waited for


class LogitBias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._biases = biases
        self._dense: Any = None  # [vocab], in the logits' library

    def apply(self, logits: Either) -> Either:
        if not self._biases:
            return logits
        if self._dense is None:
            dense = np.zeros(len(logits), np.float32)
            dense[list(self._biases)] = list(self._biases.values())
            self._dense = dense if isinstance(logits, np.ndarray) else upload(as_tensor(dense), logits.device)
        biased: Either = logits + self._dense
        return biased


class Sampler:
    def __init__(self, options: Options, prompt_ids: Sequence[int], sample: int = 0) -> None:
        temperature = min(options.temperature or 0, 1e30)  # the kernel's floats reach no further
        self._rule = Rule(
            temperature=temperature if temperature >= 1e-6 else 0,
            top_k=min(options.top_k or 0, 2**31 - 1),
            top_p=options.top_p or 1,
            min_p=options.min_p or 0,
        )
        self._bias = LogitBias(options.logit_bias or {})
        self._penalties = Penalties(
            prompt_ids, options.repetition_penalty or 1, options.frequency_penalty or 0, options.presence_penalty or 0
        )
        self.discouraged: Sequence[int] = ()  # what a constraint allows next, but would rather not have
        self._random = random.Random(None if options.seed is None else f"{options.seed}/{sample}")

    def sample_input(self, logits: Array, allowed: Mask | None) -> SampleInput:
        logits = as_tensor(logits)
        return SampleInput(logits, self._scores(logits, allowed, _masked_in_torch), self._rule, self._draw())

    def count(self, token: int) -> None:
        """Says which token the last drawing gave."""
        self._penalties.count(token)

    def choose_with(
        self, kernels: SampleKernels, logits: NDArray[np.float32], allowed: Mask | None
    ) -> tuple[int, float]:
        scores = self._scores(logits, allowed, lambda scores, mask: kernels.mask(scores, mask.bits))
        return kernels.draw(logits, scores, *self._rule, self._draw())

    def _draw(self) -> float:
        """In (0, 1], so that the first running total to reach it belongs to a token with some weight."""
        return 1 - self._random.random()

    def _scores(self, logits: Either, allowed: Mask | None, apply_mask: Callable[[Either, Mask], Either]) -> Either:
        scores = self._penalties.apply(self._bias.apply(logits))
        if allowed is None:
            return scores
        masked = apply_mask(scores, allowed)
        for token in self.discouraged:
            masked[token : token + 1] -= DISCOURAGEMENT  # a slice, so that a GPU is not waited for
        return masked


def _masked_in_torch(scores: "Tensor", allowed: Mask) -> "Tensor":
    return scores.where(upload(as_tensor(allowed.as_bools()), scores.device), -math.inf)


class Sampling:
    """One token for each row. On a GPU it is only queued, until result() is called."""

    def __init__(
        self, backend: AnyBackend, samplers: Sequence[Sampler], logits: Sequence[Array], masks: Sequence[Mask | None]
    ) -> None:
        self._samplers = samplers
        self._choices: list[tuple[int, float]] = []
        self._download: Download | None = None
        if any(mask is not None and mask.is_empty for mask in masks):  # before any row spends its random number
            raise UsageError("The mask allows no token. Loosen the constraint.")
        rows = zip(samplers, logits, masks)
        if kernels := backend.sample_kernels:
            self._choices = [sampler.choose_with(kernels, as_numpy(row), mask) for sampler, row, mask in rows]
        else:
            self.on_device = backend.sample_tokens([sampler.sample_input(row, mask) for sampler, row, mask in rows])
            self._download = Download(self.on_device)

    def result(self) -> list[tuple[int, float]]:
        """Each token and its log-probability before any penalty or mask, which is not finite if a logit is not.

        Call it once.
        """
        if self._download:
            self._choices = [(int(token), logprob) for token, logprob in self._download.wait().tolist()]
        for sampler, (token, _) in zip(self._samplers, self._choices):
            sampler.count(token)
        return self._choices
