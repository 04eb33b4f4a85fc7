"""Picks the next token, on the device that holds the logits.

The order is transformers': repetition penalty, temperature, top-k, top-p, min-p. Each reply draws
from a generator of its own, one number a token, so its draws never depend on its neighbours.
"""

import math
import random
from collections.abc import Sequence

import numpy as np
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
        scores = self._penalised(logits)
        if (self._options.temperature or 0) < 1e-6:
            token = _argmax(scores)
        else:
            candidates, weights = self._weights(scores)
            totals = weights.cumsum(0)
            # In (0, 1], so that the first total to reach it belongs to a token with some weight.
            reached = totals[-1:] * (1 - self._random.random())
            token = torch.searchsorted(totals, reached).clamp_(max=len(totals) - 1)
            token = token if candidates is None else candidates.index_select(0, token)
        if self._seen is not None:
            self._seen.index_fill_(0, token, True)
        return torch.cat((token, logits.log_softmax(0).index_select(0, token)))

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
        options, candidates = self._options, None
        temperature, top_p, min_p = options.temperature or 1, options.top_p or 1, options.min_p or 0
        if options.top_k and options.top_k < len(scores):
            scores, candidates = scores.topk(options.top_k)
        # On a CPU, work on few candidates is far quicker. On a GPU, counting them would synchronise.
        narrows = candidates is None and scores.is_cpu
        if narrows and min_p and top_p == 1:
            candidates, scores = _at_least(scores, scores.numpy().max() + temperature * math.log(min_p))
            return candidates, (scores / temperature).softmax(0)
        weights = (scores / temperature).softmax(0)
        if top_p < 1:
            if narrows:  # all tokens below this bound together weigh less than top-p leaves out
                candidates, weights = _at_least(weights, max((1 - top_p) / len(weights), weights.numpy().max() * min_p))
            weights, order = weights.sort(descending=True, stable=True)
            candidates = order if candidates is None else candidates[order]
            weights = weights * (weights.cumsum(0) - weights < top_p)
        return candidates, weights * (weights >= weights.max() * min_p) if min_p else weights


def _at_least(values: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """Indices and values. NaN passes, so that some are always left."""
    indices = np.flatnonzero(~(values.numpy() < bound))
    return torch.from_numpy(indices), torch.from_numpy(values.numpy()[indices])


def _argmax(scores: Tensor) -> Tensor:
    """torch's is not vectorised on a CPU."""
    return torch.tensor([scores.numpy().argmax()]) if scores.is_cpu else scores.argmax(0, keepdim=True)


def fetch(choices: list[Tensor]) -> list[tuple[int, float]]:
    """Brings a whole batch's tokens and log-probabilities to the host, in one synchronisation."""
    pairs = torch.stack(choices).tolist()
    if not all(math.isfinite(logprob) for _, logprob in pairs):
        raise ModelError("The model produced NaN or infinite logits. Try --kv-dtype f32, or check the weights.")
    return [(int(token), logprob) for token, logprob in pairs]
