from dataclasses import dataclass, field

import pytest

from kvchat.backends.native.backend import NativeBackend
from kvchat.diagnostics.conformance import (
    CHECKS,
    random_programs_agree_with_recomputation,
    rows_of_a_ragged_batch_are_independent,
)
from kvchat.plugin import ForgettingStrategy
from kvchat.testing import FORGETTING_CHECKS
from kvchat_strategies.paged import Paged
from kvchat_strategies.static_masked import StaticMasked
from tests.support import STRATEGIES, exhaustive

VARIANTS = ["static-masked:align=right", "paged:page_size=5", "block-mask-sliced:block_size=12"]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    ("backend", "strategy"),
    [
        ("native", "paged"),
        ("native", "static-masked:align=right"),
        ("native", "block-mask-sliced:block_size=12"),
        *(pytest.param("torch", each, marks=pytest.mark.slow) for each in VARIANTS[:2]),
        *(exhaustive("native", each) for each in ("static-masked", "paged:page_size=5", "block-mask-sliced")),
        *(exhaustive("torch", each) for each in (*STRATEGIES, VARIANTS[2])),
    ],
)
def test_built_in_strategies_conform(backend, strategy, check):
    check(strategy, backend)


@pytest.mark.slow
def test_flex_attention_crosses_blocks_in_a_ragged_batch():
    rows_of_a_ragged_batch_are_independent(VARIANTS[2], "torch")


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_portable_kernels_conform(check):
    check("paged:page_size=1", NativeBackend(threads=3, variant="portable"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", VARIANTS)
def test_passes_may_be_cut_anywhere(strategy):
    backend = NativeBackend(threads=1)
    backend.chunk = 2
    random_programs_agree_with_recomputation(strategy, backend)


class NeverClears(StaticMasked):
    def release(self, sequence, start, stop):
        pass


class NeverCopies(Paged):
    def reserve(self, span):
        table = self.tables[span.sequence.seat]
        table.pages += [self.pool.take() for _ in range(self._pages_for(span.stop) - table.stop)]


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [NeverClears(), NeverCopies()], ids=str)
def test_the_suite_catches_faults(faulty):
    with pytest.raises(AssertionError):
        for check in CHECKS:
            check(faulty, "native")


class KeepsFirstMean(ForgettingStrategy):
    def score(self, held):
        mean = self.means.setdefault(held.layer, held.keys.mean(axis=1, keepdims=True))
        return -(held.keys * mean).sum(axis=2)


class FromSetUp(KeepsFirstMean):
    def set_up(self):
        self.means = {}
        return super().set_up()


@dataclass(eq=False)
class InAField(KeepsFirstMean):
    means: dict = field(default_factory=dict)


class InItsClass(KeepsFirstMean):
    means = {}  # noqa: RUF012 (the fault)


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [FromSetUp, InAField, InItsClass])
def test_a_score_with_state_fails(faulty):
    strategy = faulty()
    with pytest.raises(AssertionError, match="depends on other calls"):
        for check in FORGETTING_CHECKS:
            check(strategy, "native")
