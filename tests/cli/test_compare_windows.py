"""`compare --windows` and `--facts`, and sweeps of a strategy's options."""

import csv
import io
import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

from kvchat.cache.registry import swept
from kvchat.cli import charts
from kvchat.cli.workload_flags import WorkloadFlags
from kvchat.diagnostics import recall
from kvchat.diagnostics.compare import Comparison
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import stretches
from kvchat_strategies.static_masked import StaticMasked
from tests.cli.test_compare_texts import TEXT, results
from tests.support import oracle_logprobs

FLAGS = {"recall": True, "facts": 2, "windows": 3, "depth": 150, "prompt_tokens": 10}
STEPS = 6


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def workload(engine, text):
    (only,) = WorkloadFlags(text, **FLAGS).workloads(engine, TEXT, STEPS, room=512)
    return only


def secrets(quiz, decode):
    return [re.search(r"(\w+) is (\d{5})$", decode(question + answer)).groups() for question, answer in quiz.questions]


def standard_error(values):
    return np.std(values, ddof=1) / np.sqrt(len(values))


def test_losses_and_their_errors_are_transformers(cli, tiny, text, workload):
    def loss(before, tokens):
        return -float(oracle_logprobs(tiny, before + tokens)[len(before) - 1 :][range(len(tokens)), tokens].sum())

    windows = workload.windows
    answers = [np.mean([loss(w.quiz.text + asked, answer) for asked, answer in w.quiz.questions]) for w in windows]
    scored = [loss(w.quiz.text, w.steps[0]) / STEPS for w in windows]
    flags = ["--text", text, "--recall", "--facts", 2, "--windows", 3, "--depth", 150, "-n", STEPS]
    (found,) = results(cli, *flags, "-s", "paged", "--kv-dtype", "f32")
    perplexity = np.exp(np.mean(scored))
    expected = {
        "answer_loss": np.mean(answers),
        "answer_loss_error": standard_error(answers),
        "perplexity": perplexity,
        "perplexity_error": perplexity * standard_error(scored),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_windows_give_what_each_gives_alone_to_a_new_cache(engine, workload):
    def run(each):
        return Comparison("tiny", [Contender.beside(engine.strategy, "keydiff:budget=32", 1)], 1).run(each)[0]

    together = run(workload)
    alone = [run(replace(each, later_windows=())) for each in workload.windows]
    for name in ("kl", "top1_agreement", "kl_from_exact", "recall", "answer_loss"):
        values = [getattr(each, name) for each in alone]
        assert getattr(together, name) == pytest.approx(np.mean(values))
        assert together.standard_errors[name] == pytest.approx(standard_error(values))
    assert together.max_logit_diff == max(each.max_logit_diff for each in alone)
    slot = engine.strategy.cache_manager.slot_bytes
    assert together.forgotten_tokens == 150 + STEPS - together.kv_used_bytes // slot > 0


@pytest.mark.parametrize("spec", ["paged", "keydiff:budget=32"])
def test_each_window_is_read_once(engine, workload, spec):
    contender = Contender.beside(engine.strategy, spec, 1)
    comparison = Comparison("tiny", [contender], repeats=2)
    events = []
    comparison.run(workload, events.append)
    asked = sum(len(question + answer) - 1 for each in workload.windows for question, answer in each.quiz.questions)
    runs = (3 + 2) * (10 + STEPS)
    assert contender.sequences[0].computed <= 3 * 150 + runs + asked
    assert len(events) == comparison.rounds(workload) and events.count("recomputing without a cache") == 3


@dataclass(eq=False)
class Compressing(StaticMasked):
    """Has work to do where a file ends."""

    def set_up(self):
        self.compressed = []
        return super().set_up()

    def room(self, sequence):
        is_due = len(sequence) in sequence.file_ends and len(sequence) not in self.compressed
        return 0 if is_due else 1000

    def make_room(self, sequence):
        self.compressed.append(len(sequence))


def test_a_context_is_compressed_before_the_clock_starts_and_before_any_question(engine, workload, monkeypatch):
    contender = Contender.beside(engine.strategy, Compressing(), 1)
    at_the_start = []
    monkeypatch.setattr(contender.strategy, "forget", lambda: at_the_start.extend(contender.strategy.compressed))
    contender.run(workload)
    contender.recall(workload.quiz)
    assert at_the_start == [140] and contender.strategy.compressed == [140, 150]


def test_a_context_is_copied_only_if_a_run_would_evict(engine, workload, monkeypatch):
    monkeypatch.setattr("kvchat.cache.snapshot.take", None)
    contender = Contender.beside(engine.strategy, "keydiff:budget=256", 1)
    contender.run(workload)
    contender.run(workload)
    assert contender.sequences[0].computed == 140 + 2 * (10 + STEPS)


@pytest.mark.parametrize("bos", [[], [0]])
def test_stretches_follow_one_another_and_each_begins_as_a_text(bos):
    def encode(text):
        return bos + list(text.encode())

    found = stretches("abcdéfghij", len(bos) + 3, encode)
    assert list(found) == [encode("abc"), encode("dé"), encode("fgh")]


def test_the_windows_together_may_be_far_longer_than_the_context(engine, text):
    (workload,) = WorkloadFlags(text, windows=20, depth=500).workloads(engine, TEXT * 10, STEPS, room=512)
    assert len(workload.windows) == 20


def test_every_fact_is_different_and_the_default_ones_stay(engine):
    encode = partial(engine.encode, raw=True)
    ids = encode(TEXT) * 3
    plant = partial(recall.plant, ids, encode, engine.decode)
    assert secrets(plant(), engine.decode)[::15] == [("baker", "60494"), ("gardener", "28316")]
    quiz = plant(128)
    owners, numbers = zip(*secrets(quiz, engine.decode))
    assert len(set(owners)) == len(set(numbers)) == 128 and len(quiz.text) == len(ids)
    text = engine.decode(quiz.text)
    assert all(f"the {owner} is {number}." in text for owner, number in zip(owners, numbers))
    first, second = (sum(secrets(plant(64, window), engine.decode), ()) for window in (0, 1))
    assert not set(first) & set(second) and recall.filler(9, 0) != recall.filler(9, 1)


def test_errors_are_null_with_one_window_and_have_rows_of_their_own_with_more(cli):
    flags = ["compare", "--recall", "--depth", 100, "--prompt-tokens", 4, "-n", 2, "-s", "paged"]
    (one,) = csv.DictReader(io.StringIO(cli(*flags, "--csv").out))
    errors = {name: value for name, value in one.items() if name.endswith("_error")}
    assert errors == {f"{name}_error": "" for name in ("kl", "top1_agreement", "recall", "answer_loss")}
    assert "±" not in cli(*flags).out
    assert re.search(r"\nanswer loss +[\d.]+\n  std. error +±[\d.]+\n", cli(*flags, "--windows", 2).out)


def test_swept_options_give_every_combination_and_curves_follow_the_longest():
    assert swept("a|b.py:Mine:x=1") == [("a|b.py:Mine:x=1", "")]
    assert swept("my.py:Mine:on=a|b,y=0,x=1|2|3") == [
        (f"my.py:Mine:on={on},y=0,x={x}", f"my.py:Mine:on={on},y=0,x=1|2|3") for on in "ab" for x in "123"
    ]


def test_a_sweep_has_a_column_for_each_value_and_a_curve_for_each_cache_type(cli, text):
    flags = ["--text", text, "--depth", 60, "-n", 2, "-s", "streaming:budget=16|48"]
    flags += ["--kv-dtype", "f32", "--kv-dtype", "f16"]
    found = [(each["strategy"], each["kv_reserved_bytes"]) for each in results(cli, *flags)]
    assert found == [(f"streaming:budget={budget}", budget * slot) for budget in (16, 48) for slot in (256, 128)]
    report = cli("compare", *flags).out
    assert "··· streaming:budget=16|48 f32" in report and "+++ streaming:budget=16|48 f16" in report


def test_a_curve_joins_its_points_in_order_of_bytes_and_fits_a_narrow_terminal(monkeypatch):
    monkeypatch.setattr(charts, "width", lambda: 40)
    label = charts.Label("a long name " * 3, "curve")
    valley = [charts.Point(label, size, error) for size, error in ((10, 1), (90, 1), (50, 0))]
    lines = charts._scatter("a long title " * 4, valley).splitlines()
    assert " ".join(lines).count("title") == 4
    (top,) = [line for line in lines if re.search("A.*B│", line)]
    assert top.count("·") < 4 < sum(line.count("·") for line in lines) - 3 and max(map(len, lines)) <= 40


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["complete", "hi", "-s", "keydiff:budget=16|32"], "Only `kvchat compare`"),
        (["compare", "-s", "keydiff:budget=16|"], "whole number"),
        (["compare", "-s", "paged|keydiff"], "one name at a time"),
    ],
)
def test_wrong_sweeps(cli, arguments, words):
    cli(*arguments).assert_refused(2, words)
