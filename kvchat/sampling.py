"""Picks the next token, on the device that holds the logits.

The order is transformers': repetition penalty, temperature, top-k, top-p, min-p. Each reply draws
from a generator of its own, one number a token, so its draws never depend on its neighbours.
"""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import ModelError
from .options import Options

# A torch tensor on a GPU. On a CPU a numpy array, whose small operations take a third of the time.
Array = Any


def _library(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


class Sampler:
    def __init__(self, options: Options, prompt_ids: Sequence[int], sample: int = 0) -> None:
        self._options, self._prompt_ids = options, prompt_ids
        self._random = random.Random(None if options.seed is None else f"{options.seed}/{sample}")
        self._seen: Array = None  # bool [vocab]

    @np.errstate(all="ignore")  # draw() reports NaN
    def choose(self, logits: Array) -> Array:
        """The token and its log-probability, [2], still on the device."""
        xp, scores = _library(logits), self._penalised(logits)
        if (self._options.temperature or 0) < 1e-6:
            token = scores.argmax()[None]
        else:
            candidates, weights = self._weights(scores)
            totals = weights.cumsum(0, dtype=np.float64 if xp is np else None)  # numpy adds one by one
            # In (0, 1], so that the first total to reach it belongs to a token with some weight.
            token = xp.searchsorted(totals[:-1], totals[-1:] * (1 - self._random.random()))
            token = token if candidates is None else candidates[token]
        if self._seen is not None:
            self._seen[token] = token >= 0  # True, but from the device
        shifted = logits - logits.max()
        return xp.concatenate((token, shifted[token] - xp.log(xp.exp(shifted, out=shifted).sum())))

    def _penalised(self, logits: Array) -> Array:
        xp, penalty = _library(logits), self._options.repetition_penalty or 1
        if penalty == 1:
            return logits
        if self._seen is None:
            self._seen = xp.zeros_like(logits, dtype=bool)
            self._seen[list(self._prompt_ids)] = True
        return xp.where(self._seen, xp.where(logits > 0, logits / penalty, logits * penalty), logits)

    def _weights(self, scores: Array) -> tuple[Array, Array]:
        """Candidate tokens (None: all, in order) and their probabilities, relative to the likeliest."""
        xp, options, top, candidates = _library(scores), self._options, scores.max(), None
        temperature, top_p, min_p = options.temperature or 1, options.top_p or 1, options.min_p or 0
        # Few candidates are quicker to work on. But on a GPU, counting them would synchronise.
        if (k := options.top_k) and k < len(scores):
            candidates = scores.topk(k).indices if xp is torch else np.sort(np.argpartition(scores, -k)[-k:])
        elif xp is np and min_p and top_p == 1:
            candidates = _at_least(scores, top + temperature * math.log(min_p) - 1e-3)
        weights = xp.exp(((scores if candidates is None else scores[candidates]) - top) / temperature)
        if top_p < 1:
            mass = weights.sum()
            # All tokens below this bound together weigh less than top-p leaves out.
            order = None if xp is torch else _at_least(weights, max((1 - top_p) * mass / len(weights), min_p))
            order = xp.argsort(-weights) if order is None else order[np.argsort(-weights[order])]
            candidates, weights = order if candidates is None else candidates[order], weights[order]
            weights = weights * (weights.cumsum(0) - weights < top_p * mass)
        return candidates, weights * (weights >= min_p) if min_p else weights


def _at_least(values: Array, bound: float) -> Array:
    """NaN passes, so that some are always left."""
    return np.flatnonzero(~(values < bound))


def draw(samplers: list[Sampler], logits: Tensor) -> list[tuple[int, float]]:
    """A token and its log-probability for each row, brought to the host in one synchronisation."""
    rows: Array = logits.numpy() if logits.is_cpu else logits
    pairs = _library(rows).stack([sampler.choose(row) for sampler, row in zip(samplers, rows)]).tolist()
    if not all(math.isfinite(logprob) for _, logprob in pairs):
        raise ModelError("The model produced NaN or infinite logits. Try --kv-dtype f32, or check the weights.")
    return [(int(token), logprob) for token, logprob in pairs]
