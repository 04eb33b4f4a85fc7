"""Picks the next token, on the device that holds the logits.

The order is transformers': repetition penalty, temperature, top-k, top-p, min-p. Each reply draws
from a generator of its own, one number a token, so its draws never depend on its neighbours.
"""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from .errors import ModelError
from .options import Options


class Sampler:
    def __init__(self, options: Options, prompt_ids: Sequence[int], sample: int = 0) -> None:
        self._options, self._prompt_ids = options, prompt_ids
        self._random = random.Random(None if options.seed is None else f"{options.seed}/{sample}")
        self._seen: Tensor | None = None  # bool [vocab]

    def choose(self, logits: Tensor) -> Tensor:
        """The token and its log-probability as float32 [2], still on the device. See fetch()."""
        scores, temperature = self._penalised(logits), self._options.temperature or 0
        if temperature < 1e-6:
            token = _argmax(scores)
        else:
            candidates, weights = self._weights(scores / temperature)
            totals = weights.cumsum(0)
            # In (0, 1], so that the first total to reach it belongs to a token with some weight.
            reached = totals[-1:] * (1 - self._random.random())
            token = torch.searchsorted(totals, reached).clamp(max=len(totals) - 1)
            token = token if candidates is None else candidates[token]
        if self._seen is not None:
            self._seen.index_fill_(0, token, True)
        return torch.cat((token.float(), logits.log_softmax(0)[token]))

    def _penalised(self, logits: Tensor) -> Tensor:
        penalty = self._options.repetition_penalty or 1
        if penalty == 1:
            return logits
        if self._seen is None:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            self._seen[list(self._prompt_ids)] = True
        return torch.where(self._seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)

    def _weights(self, scores: Tensor) -> tuple[Tensor | None, Tensor]:
        """Candidate tokens (None: all, in order) and their unnormalised probabilities."""
        top_k, top_p, min_p = self._options.top_k, self._options.top_p or 1, self._options.min_p or 0
        candidates = None
        if top_k and top_k < len(scores):
            scores, candidates = scores.topk(top_k)
        weights = scores.softmax(0)
        floor = weights.max() * min_p
        if candidates is None and weights.is_cpu:
            # Sorting a whole vocabulary takes milliseconds, and top-p keeps no token below this bound.
            # (On a GPU, learning how many are left would cost a synchronisation.)
            bound = max(float(floor), (1 - top_p) / len(weights))
            if bound > 0 and len(likely := torch.from_numpy((weights.numpy() >= bound).nonzero()[0])):
                candidates, weights = likely, weights[likely]
        if top_p < 1:
            weights, order = weights.sort(descending=True, stable=True)
            candidates = order if candidates is None else candidates[order]
            weights = weights * (weights.cumsum(0) - weights < top_p)
        return candidates, weights * (weights >= floor) if min_p else weights


def _argmax(scores: Tensor) -> Tensor:
    """torch's is not vectorised on a CPU."""
    return torch.tensor([scores.numpy().argmax()]) if scores.is_cpu else scores.argmax(0, keepdim=True)


def fetch(choices: list[Tensor]) -> list[tuple[int, float]]:
    """Brings a whole batch's tokens and log-probabilities to the host, in one synchronisation."""
    pairs = torch.stack(choices).tolist()
    if not all(math.isfinite(logprob) for _, logprob in pairs):
        raise ModelError("The model produced NaN or infinite logits. Try --kv-dtype f32, or check the weights.")
    return [(int(token), logprob) for token, logprob in pairs]
