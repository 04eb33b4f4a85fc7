"""The strategies that evict, against an independent version of each method."""

import functools
import signal
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import kvchat
from kvchat.cache import forgetting
from kvchat.plugin import ForgettingStrategy, PagedView
from kvchat.testing import CHECKS, FORGETTING_CHECKS
from tests.models.test_families import FAMILIES
from tests.strategies import eviction_oracle
from tests.support import BACKENDS, FORGETTING, exhaustive, oracle_logprobs, random_ids, write_checkpoint

IDS = random_ids(110)
SIZES = "budget=32,block=6"
# The oracle computes a Llama's layer. test_families.py evicts from the other families too.
LIKE_LLAMA = [name for name in FAMILIES if not name.startswith(("granite", "phi", "gemma", "ministral"))]


@functools.cache
def expected(folder, name):
    return eviction_oracle.evicting_logprobs(folder, IDS, getattr(eviction_oracle, name), budget=32, block=6)


def logprobs(strategy, cuts=(50, 51, 52, 53, 54, 55, 56, 57, 60)):
    sequence = strategy.open()
    pieces = [strategy.step([sequence], [piece.tolist()])[0] for piece in np.split(np.array(IDS), cuts)]
    return torch.cat(pieces).log_softmax(-1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FORGETTING)
def test_each_method_is_exact_until_it_evicts_and_then_equals_its_plain_version(tiny, name, backend):
    actual = logprobs(kvchat.load(tiny, strategy=f"{name}:{SIZES}", backend=backend, kv_dtype="f32").strategy)
    exact = oracle_logprobs(tiny, IDS)
    torch.testing.assert_close(actual[:32], exact[:32], atol=1e-4, rtol=0)
    torch.testing.assert_close(actual, expected(tiny, name), atol=1e-4, rtol=0)
    assert (actual[32] - exact[32]).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name", "changes"),
    [
        ("qwen2.5, yarn", "streaming", {}),
        ("llama 3.2", "keydiff", {"max_position_embeddings": 64}),
        ("smollm3", "snapkv", {"max_position_embeddings": 64}),
        ("mistral", "keydiff", {"sliding_window": 45}),
        *(exhaustive(family, name, {}) for family in LIKE_LLAMA for name in FORGETTING),
    ],
)
def test_rope_scaling_windows_layers_without_rope_and_texts_beyond_the_models_context(
    tmp_path, monkeypatch, family, name, changes
):
    monkeypatch.setattr(forgetting, "POSITION_PERIOD", 16)
    model_type, features = FAMILIES[family]
    folder = write_checkpoint(tmp_path, model_type, **features | changes)
    actual = logprobs(kvchat.load(folder, strategy=f"{name}:{SIZES}", kv_dtype="f32").strategy)
    torch.testing.assert_close(actual, expected(folder, name), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kv_dtype", ["f16", "q8", "q4"])
def test_rounding_does_not_pile_up_in_the_keys_that_move(tiny, kv_dtype):
    """The first layer's keys depend only on their tokens and positions."""
    strategy = kvchat.load(tiny, strategy="streaming:budget=16,block=1", kv_dtype=kv_dtype).strategy
    sequence = strategy.open()
    strategy.prefill([sequence], [IDS[:4]])
    first = strategy.cache.read(0, 4)[:, 0, 0].float()
    strategy.prefill([sequence], [random_ids(300)])
    moved = strategy.cache.read(0, 4)[:, 0, 0].float()

    def pair_lengths(keys):
        return torch.hypot(*keys.chunk(2, dim=-1))

    tolerance = {"f16": 0.001, "q8": 0.01, "q4": 0.04}[kv_dtype] * first.abs().max()
    assert (pair_lengths(moved) - pair_lengths(first)).abs().max() < tolerance < (moved - first).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS + FORGETTING_CHECKS)
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("streaming", "native"),
        ("snapkv", "native"),
        exhaustive("keydiff", "native"),
        *(exhaustive(name, "torch") for name in FORGETTING),
    ],
)
def test_conformance(name, backend, check):
    check(name, backend)


@dataclass(eq=False)
class Unseeded(ForgettingStrategy):
    def score(self, held):
        return np.random.default_rng().random(held.indices.shape)


@dataclass(eq=False)
class Oldest(ForgettingStrategy):
    def score(self, held):
        return held.indices


class NeverMoves(Oldest):
    def reposition(self, indices, protected, length):
        return indices, length


class ForgetsToRotate(Oldest):
    def make_room(self, sequence):
        self._rotate = lambda *_: None
        super().make_room(sequence)


class ClosesGaps(Oldest):
    """Sound, and unlike the built-in ones: every key moves at every eviction."""

    def reposition(self, indices, protected, length):
        return np.arange(indices.shape[2]), indices.shape[2]


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [Unseeded(), NeverMoves(), ForgetsToRotate()], ids=str)
def test_the_suite_catches_faults(faulty):
    with pytest.raises(AssertionError):
        for check in FORGETTING_CHECKS:
            check(faulty, "native")


def test_a_strategy_may_narrow_the_window_of_its_view(engine, tiny):
    class Narrow(Oldest):
        def select(self, spans, window):
            view = super().select(spans, window)
            return PagedView(view.page_size, view.table, view.lengths, view.counts, 5)

    visible = torch.ones(1, len(IDS), len(IDS), dtype=torch.bool).tril().triu(-4)
    actual = logprobs(Narrow(budget=32).attach(engine.strategy.model, 64, kv_dtype="f32"))
    torch.testing.assert_close(actual, oracle_logprobs(tiny, IDS, visible), atol=1e-4, rtol=0)


def test_a_strategy_may_choose_positions():
    for check in FORGETTING_CHECKS[:4]:
        check(ClosesGaps(), "native")


@pytest.mark.parametrize("score", [lambda held: np.zeros(3), lambda held: 1 / 0, lambda held: None])
def test_a_score_that_fails_is_named_and_changes_nothing(engine, monkeypatch, score):
    strategy = Oldest(budget=16).attach(engine.strategy.model, 64, kv_dtype="f32")
    sequence = strategy.open()
    strategy.prefill([sequence], [IDS[:16]])
    with monkeypatch.context() as patch, pytest.raises(kvchat.ModelError, match=r"Oldest.*failed in score"):
        patch.setattr(Oldest, "score", staticmethod(score))
        strategy.step([sequence], [[5]])
    assert (len(sequence), sequence.forgotten) == (16, 0)
    assert strategy.step([sequence], [[5]]).isfinite().all()


@pytest.mark.parametrize(
    ("spec", "word"),
    [
        ("streaming:budget=2000", "exceeds the context"),
        ("streaming:budget=3", "at least 8"),
        ("keydiff:budget=32,block=20", "half the budget"),
        ("keydiff:budget=32,recent=30", "too few"),
        ("snapkv:budget=32,window=16", "Raise its block"),
        ("snapkv:pool=4", "odd"),
    ],
)
def test_sizes_that_cannot_work_are_refused_before_the_load(cli, monkeypatch, spec, word):
    monkeypatch.setattr("kvchat.api.loader.load_llama", None)
    cli("complete", "hi", "-s", spec).assert_refused(2, word)
    cli("compare", "-s", "paged", "-s", spec).assert_refused(2, word)


def test_the_default_budget_leaves_scores_a_choice_and_one_that_does_not_is_told(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, max_position_embeddings=64)
    by_age, by_key = (logprobs(kvchat.load(folder, strategy=name).strategy) for name in ("streaming", "keydiff"))
    kvchat.load(folder, strategy="streaming:budget=64")
    assert (by_age - by_key).abs().max() > 0.1 and not caplog.text
    kvchat.load(folder, strategy="keydiff:budget=64")
    assert "whatever their scores" in caplog.text


def test_a_score_may_write_to_what_it_is_shown(engine, monkeypatch):
    def in_place(held):
        scores = held.indices
        scores[:, ::5] += 1000
        return scores

    results = []
    for score in (in_place, lambda held: in_place(replace(held, indices=held.indices.copy()))):
        monkeypatch.setattr(Oldest, "score", staticmethod(score))
        results.append(logprobs(Oldest(budget=32).attach(engine.strategy.model, 64)))
    assert torch.equal(*results)


def test_ctrl_c_stops_a_score(engine, monkeypatch):
    finished = []
    monkeypatch.setattr(Oldest, "score", lambda *_: finished.append(signal.raise_signal(signal.SIGINT)))
    strategy = Oldest(budget=16).attach(engine.strategy.model, 64)
    sequence = strategy.open()
    with pytest.raises(KeyboardInterrupt):
        strategy.prefill([sequence], [IDS[:20]])
    assert not finished and not sequence.forgotten


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ("def __post_init__(self): raise ValueError('no')", "Cannot create"),
        ("size: 'Unknown' = 1", "annotations"),
        ("def reposition(self, *given): return 1", "failed in reposition()"),
        ("def reposition(self, *given): return neighbour.fail()", "neighbourly"),
    ],
)
def test_a_fault_in_a_strategys_file_is_named(cli, tmp_path, body, word):
    (tmp_path / "neighbour.py").write_text("def fail(): raise ValueError('neighbourly')")
    (path := tmp_path / "mine.py").write_text(
        "import dataclasses, neighbour, kvchat_strategies.keydiff as keydiff\n"
        f"@dataclasses.dataclass(eq=False)\nclass Mine(keydiff.KeyDiff):\n    {body}"
    )
    outcome = cli("complete", "the weather is fine " * 9, "-s", f"{path}:Mine:budget=16")
    assert outcome.status and word in outcome.err and "unexpected" not in outcome.err
