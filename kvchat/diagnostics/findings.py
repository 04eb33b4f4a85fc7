"""What a comparison finds of one strategy in each window of a text, and the means and standard errors of that."""

import math
from dataclasses import astuple, dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch

from kvchat.cache.sequence import Usage

from .agreement import Judge
from .contender import Contender


class Estimate(NamedTuple):
    value: float | None  # None if it was not measured
    error: float | None  # None also with one window


@dataclass
class Findings:
    is_exact: bool = True
    logit_diffs: list[float] = field(default_factory=list)
    forgotten: list[int] = field(default_factory=list)
    _usages: list[Usage] = field(default_factory=list)
    _figures: dict[str, list[float]] = field(default_factory=dict)  # a number for each window

    def add_run(self, contender: Contender, judge: Judge) -> None:
        """Keeps only numbers, so that the judge's logits can be freed."""
        self.is_exact &= contender.is_exact
        self.logit_diffs += judge.logit_diffs
        self.forgotten += [sequence.forgotten for sequence in contender.sequences]
        self._usages.append(contender.strategy.usage())
        self._add("kl", judge.kls)
        self._add("top1_agreement", judge.top1_shares)
        self._add("kl_from_exact", judge.kls_from_exact)
        self._add("loss", judge.surprises)

    def add_answers(self, rights: list[float], losses: list[float]) -> None:
        self._add("recall", rights)
        self._add("answer_loss", losses)

    def _add(self, name: str, values: list[float]) -> None:
        if values:
            self._figures.setdefault(name, []).append(fmean(values))

    @property
    def usage(self) -> Usage:
        """The mean over the windows."""
        return Usage(*(round(fmean(sizes)) for sizes in zip(*map(astuple, self._usages))))

    def estimates(self) -> dict[str, Estimate]:
        names = ("kl", "top1_agreement", "kl_from_exact", "recall", "answer_loss")
        means = {name: self._mean(name) for name in names}
        return means | {"perplexity": _exponential(self._mean("loss"))}

    def _mean(self, name: str) -> Estimate:
        """In torch, since statistics.stdev() fails on a NaN."""
        if name not in self._figures:
            return Estimate(None, None)
        values = torch.tensor(self._figures[name], dtype=torch.float64)
        error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else None
        return Estimate(float(values.mean()), error)


def _exponential(loss: Estimate) -> Estimate:
    """The error is carried over to first order."""
    if loss.value is None:
        return loss
    value = float(torch.tensor(loss.value, dtype=torch.float64).exp())  # math.exp() may overflow
    return Estimate(value, None if loss.error is None else value * loss.error)
