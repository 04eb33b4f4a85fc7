"""How far a strategy's predictions are from a reference's, and from a text."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Agreement:
    max_logit_diff: float
    kl: float  # nats a token
    top1: float


@dataclass
class Judge:
    """Takes the logits of one pass after another, and keeps only a few numbers of each."""

    recomputed: Tensor | None  # [batch, passes, vocab], by the same weights
    exact: Tensor | None  # likewise, by the checkpoint's own
    truth: list[int]  # what the passes should predict, if a text is scored
    _passes: int = 0
    _agreements: list[Agreement] = field(default_factory=list)
    _from_exact: list[float] = field(default_factory=list)
    _surprises: list[float] = field(default_factory=list)

    def see(self, logits: Tensor) -> None:
        """[batch, vocab]"""
        index = self._passes
        self._passes += 1
        logits = logits.cpu()
        if self.recomputed is not None:
            self._agreements.append(_agreement(self.recomputed[:, index], logits))
        if index < len(self.truth):
            self._surprises.append(-float(logits[0].double().log_softmax(-1)[self.truth[index]]))
            if self.exact is not None:
                self._from_exact.append(_kl(self.exact[:, index], logits))

    @property
    def agreement(self) -> Agreement | None:
        if not self._agreements:
            return None
        # Python's max() would pass over a NaN.
        largest = torch.tensor([each.max_logit_diff for each in self._agreements], dtype=torch.float64).max()
        kl = _mean(each.kl for each in self._agreements)
        return Agreement(float(largest), kl, _mean(each.top1 for each in self._agreements))

    @property
    def kl_from_exact(self) -> float | None:
        return _mean(self._from_exact) if self._from_exact else None

    @property
    def perplexity(self) -> float | None:
        if not self._surprises:
            return None
        return float(torch.tensor(_mean(self._surprises), dtype=torch.float64).exp())  # math.exp() may overflow


def _mean(values: Iterable[float]) -> float:
    listed = list(values)
    return math.fsum(listed) / len(listed)


def _kl(expected: Tensor, actual: Tensor) -> float:
    p = expected.double().log_softmax(-1)
    q = actual.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean().clamp(min=0))


def _agreement(expected: Tensor, actual: Tensor) -> Agreement:
    top1 = (expected.argmax(-1) == actual.argmax(-1)).double().mean()
    return Agreement(float((expected - actual).abs().max()), _kl(expected, actual), float(top1))
