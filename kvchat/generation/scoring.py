"""The model's own log-probabilities: of a prompt's tokens, and of the likeliest at each place."""

from typing import NamedTuple

import numpy as np

from kvchat_weights.arrays import Array, as_numpy

MAX_LOGITS = 1 << 24  # a prompt is scored in passes of at most this many, which is 64 MB

Likeliest = list[tuple[int, float]]  # tokens and their log-probabilities, the likeliest first


class Score(NamedTuple):
    logprob: float
    likeliest: Likeliest


class Distribution:
    """After one token. `logits` is [vocab]."""

    def __init__(self, logits: Array) -> None:
        logits = as_numpy(logits)
        with np.errstate(invalid="ignore"):  # NaN is reported with the request
            self._shifted = logits - logits.max()
            self._log_total = np.log(np.exp(self._shifted).sum())

    def logprob(self, token: int) -> float:
        return float(self._shifted[token] - self._log_total)

    def likeliest(self, count: int) -> Likeliest:
        if count <= 1:
            tokens = [int(self._shifted.argmax())][:count]
        else:
            tokens = np.argpartition(self._shifted, -count)[-count:].tolist()
        return sorted(((token, self.logprob(token)) for token in tokens), key=lambda pair: (-pair[1], pair[0]))

    def score(self, token: int, count: int) -> Score:
        return Score(self.logprob(token), self.likeliest(count))
