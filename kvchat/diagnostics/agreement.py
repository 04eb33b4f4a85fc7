"""How far a strategy's predictions are from a reference's, and from a text."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Judge:
    """Takes the logits of one pass after another, and keeps only a few numbers of each."""

    recomputed: Tensor | None  # [batch, passes, vocab], by the same weights
    exact: Tensor | None  # likewise, by the checkpoint's own
    truth: list[int]  # what the passes should predict, if a text is scored
    # A number for each pass. Those of a measure that lacks its reference stay empty.
    logit_diffs: list[float] = field(default_factory=list)
    kls: list[float] = field(default_factory=list)  # nats a token
    top1_shares: list[float] = field(default_factory=list)
    kls_from_exact: list[float] = field(default_factory=list)
    surprises: list[float] = field(default_factory=list)
    _passes: int = 0

    def see(self, logits: Tensor) -> None:
        """[batch, vocab]"""
        index = self._passes
        self._passes += 1
        logits = logits.cpu()
        if self.recomputed is not None:
            expected = self.recomputed[:, index]
            self.logit_diffs.append(float((expected - logits).abs().max()))
            self.kls.append(_kl(expected, logits))
            self.top1_shares.append(float((expected.argmax(-1) == logits.argmax(-1)).double().mean()))
        if index < len(self.truth):
            self.surprises.append(-float(logits[0].double().log_softmax(-1)[self.truth[index]]))
            if self.exact is not None:
                self.kls_from_exact.append(_kl(self.exact[:, index], logits))


def largest(values: list[float]) -> float | None:
    """Python's max() would pass over a NaN."""
    return float(torch.tensor(values, dtype=torch.float64).max()) if values else None


def _kl(expected: Tensor, actual: Tensor) -> float:
    p = expected.double().log_softmax(-1)
    q = actual.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean().clamp(min=0))
