"""`compare --text` and `--recall`."""

from functools import partial

import pytest
import torch

import kvchat
from kvchat.cli.charts import Label, Point
from kvchat.diagnostics import recall
from kvchat.diagnostics.contender import Contender
from kvchat.diagnostics.workloads import Quiz, first_tokens, scored
from tests.support import REAL_MODEL, exhaustive, oracle_logprobs, random_ids

TEXT = "\n".join(f"the user asks {n} about the weather in the north, café {n * n}." for n in range(70))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def results(cli, *arguments):
    outcome = cli("compare", "--json", *arguments)
    assert outcome.status == 0, outcome.err
    return outcome.objects[0]["results"]


def test_perplexity_is_transformers_at_every_depth(cli, tiny, engine, text):
    ids = engine.encode(TEXT, raw=True)[:300]
    surprises = -oracle_logprobs(tiny, ids)[range(299), ids[1:]]
    found = results(cli, "--text", text, "--sweep", "0,50,200", "-n", 20, "-s", "paged", "--kv-dtype", "f32")
    assert [each["depth"] for each in found] == [1, 50, 200]
    for each in found:
        expected = surprises[each["depth"] - 1 :][:20].mean().exp()
        assert each["perplexity"] == pytest.approx(float(expected), rel=1e-4) and each["kl_from_exact"] < 1e-8


def test_kl_from_exact_includes_what_quantised_weights_lose(cli, tiny, text):
    (result,) = results(cli, "--text", text, "--depth", 30, "-n", 10, "-s", "paged", "-q", "q4", "--kv-dtype", "f32")
    engine = kvchat.load(tiny, quantize="q4", kv_dtype="f32")
    ids = engine.encode(TEXT, raw=True)[:39]
    p = oracle_logprobs(tiny, ids)[29:]
    q = engine.strategy.step([engine.strategy.open()], [ids])[0, 29:].log_softmax(-1)
    assert result["kl_from_exact"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.05)
    assert result["kl"] < result["kl_from_exact"] / 10


def test_each_strategy_runs_with_each_cache_type_and_a_loser_is_named(cli, text):
    flags = ["--text", text, "--depth", 100, "-n", 8, "-s", "paged", "-s", "streaming:budget=64"]
    flags += ["--kv-dtype", "f32", "--kv-dtype", "q8"]
    pairs = [(each["strategy"], each["kv_dtype"]) for each in results(cli, *flags)]
    assert pairs == [(name, kv_dtype) for name in ("paged", "streaming:budget=64") for kv_dtype in ("f32", "q8")]
    report = cli("compare", *flags).out
    (loser,) = [line for line in report.splitlines() if line.startswith("  C streaming:budget=64 f32")]
    assert "loses to B" in loser and "KL from exact against" in report and max(map(len, report.splitlines())) <= 80


def test_rounding_noise_beats_nothing():
    a, b = Label("a"), Label("b")
    assert not Point(a, 100, 1e-7).beats(Point(b, 100, 3e-7))
    assert not Point(a, 50, 0.2).beats(Point(b, 100, 0.1))
    assert Point(a, 50, 3e-7).beats(Point(b, 100, 1e-7))


def test_a_cache_that_forgets_must_agree_until_it_does_and_reads_past_the_models_context(cli, text):
    within, evicted, beyond = results(cli, "--text", text, "--sweep", "40,200,1100", "-n", 4, "-s", "snapkv", "-c", 64)
    assert within["kl"] < within["kl_limit"] and evicted["kl_limit"] is None and evicted["kl"] > 1e-3
    assert beyond["kl"] is beyond["kl_from_exact"] is None and beyond["perplexity"] > 1


def test_a_context_is_computed_once_and_every_run_starts_from_it(engine):
    contender = Contender.beside(engine.strategy, "snapkv:budget=32", 1)
    workload = scored(random_ids(120), depth=100, prompt_tokens=10, steps=20)
    runs = [[], []]
    for logits in runs:
        contender.run(workload, logits.append)
    assert torch.equal(*map(torch.cat, runs)) and contender.sequences[0].computed == 90 + 2 * 30


@pytest.mark.slow
@pytest.mark.parametrize("depth", [exhaustive(200), 1500])
def test_facts_are_planted_whole_and_spread_out(depth):
    engine = kvchat.load(REAL_MODEL)
    encode, decode = partial(engine.encode, raw=True), engine.decode
    quiz = recall.plant(first_tokens(recall.filler(depth), depth, encode), encode, decode)
    text = decode(quiz.text)
    assert len(quiz.text) == depth and len(quiz.questions) == min(depth // 64, 16)
    for index, (question, answer) in enumerate(quiz.questions):
        fact = decode(question + answer).rpartition(":")[2]
        assert text.count(f".{fact}.") == 1
        assert index <= text.index(fact) / len(text) * len(quiz.questions) < index + 1


def test_recall_counts_the_answers_that_are_whole(parrot):
    engine = kvchat.load(parrot("one", "two", "three"))
    one, two, three = engine.complete("hi").token_ids[:3]
    quiz = Quiz([5, 6], [([7], [one, two, three]), ([7], [one, three]), ([7, one], [two]), ([7], [two])])
    assert Contender.beside(engine.strategy, "paged", 1).recall(quiz)[0] == [1, 0, 1, 0]


@pytest.mark.slow
def test_a_real_model_recalls_only_what_is_held(cli):
    flags = ["-m", REAL_MODEL, "--recall", "--depth", 200, "--prompt-tokens", 1, "-n", 1]
    whole, cut = results(cli, *flags, "-s", "paged", "-s", "streaming:budget=40")
    assert whole["recall"] > 0.5 and cut["recall"] == 0 and "perplexity" not in whole


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["--text", "TEXT", "--depth", 5000, "-s", "streaming"], "Lower them"),
        (["--text", "TEXT", "-c", 100], "context is 100"),
        (["--text", "TEXT", "--batch-size", 2], "one text"),
        (["--text", "TEXT", "hello"], "prompt"),
        (["--text", "nowhere.txt"], "Cannot read"),
        (["--text", "/dev/null"], "empty"),
        (["--recall", "--depth", 20], "too short"),
        (["--recall", "--depth", 200, "--facts", 20], "lower --facts"),
        (["--recall", "--depth", 200, "--facts", 500], "at most 151"),
        (["--recall", "--facts", 0], "facts"),
        (["--recall", "--windows", 0], "windows"),
        (["--text", "TEXT", "--facts", 2], "Add --recall"),
        (["--windows", 1], "Add --text or --recall"),
        (["--text", "TEXT", "--depth", 500, "--windows", 50], "Lower them or --windows"),
        (["--kv-dtype", "f16", "--kv-dtype", "q3"], "q3"),
    ],
)
def test_wrong_calls(cli, text, arguments, word):
    cli("compare", *(text if each == "TEXT" else each for each in arguments)).assert_refused(2, word)


def test_the_notes_say_what_each_row_is_against_and_what_quantising_adds(cli, text):
    flags = ["--text", text, "--depth", 30, "-n", 10, "-s", "paged", "-q", "q4"]

    def notes(backend):
        return " ".join(cli("compare", *flags, "--backend", backend).out.split())

    said = notes("native")
    assert "top-1 are against recomputation with the same q4 weights" in said and "includes what -q q4 loses" in said
    assert "magnifies" in said and "magnifies" not in notes("torch")
    (native,), (in_torch,) = (results(cli, *flags, "--backend", backend) for backend in ("native", "torch"))
    assert native["kl"] > 10 * in_torch["kl"]
