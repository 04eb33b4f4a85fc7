"""The benchmarks run. On tiny models their figures mean nothing, so no timing is checked."""

import importlib
import os
import pkgutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import benchmarks
import kvchat
from benchmarks import __main__ as bench
from benchmarks import depth, drafts, features, page, paired, quality, scheduling, start_up
from benchmarks.gpu import supervisor
from tests.support import exhaustive, write_checkpoint, write_parrot

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("bench"), vocab_size=30000, max_position_embeddings=8192))


def test_every_script_imports():
    names = {each.name for each in pkgutil.iter_modules(benchmarks.__path__)}
    assert len([importlib.import_module(f"benchmarks.{name}") for name in names]) >= 9


@pytest.fixture
def results(tmp_path, monkeypatch):
    """Benchmarks write to a page with empty places. Returns what reads its rows, without the header."""
    names = [module.TABLE.name for module in (paired, depth, drafts, quality)]
    monkeypatch.setattr(page, "PAGE", tmp_path / "page.md")
    page.PAGE.write_text("".join(f"<!-- {name} -->\n<!-- /{name} -->\n" for name in names))
    return lambda: [line[2:-2].split(" | ") for line in page.PAGE.read_text().splitlines() if line[:2] == "| "][1:]


def test_a_row_replaces_only_that_of_its_table_machine_and_keys(results, monkeypatch):
    other = "<!-- other -->\n\n**Old**\n\n| Size | Rate |\n|---|---|\n| 1 | 0 |\n\n<!-- /other -->\n"
    page.PAGE.write_text(f"Before\n<!-- rates -->\n<!-- /rates -->\nBetween\n{other}")
    table = page.Table("rates", ("Size",), ("Rate",))
    for machine, size, rate in [("Old", 10, "a"), ("Old", 1, "b"), ("Old", 2, "c"), ("New", 1, "d"), ("Old", 1, "e")]:
        monkeypatch.setattr(page, "machine", partial(str, machine))
        table.record(size, rate)
    assert page.PAGE.read_text() == (
        "Before\n<!-- rates -->\n\n"
        "**Old**\n\n| Size | Rate |\n|---|---|\n| 10 | a |\n| 1 | e |\n| 2 | c |\n\n"
        "**New**\n\n| Size | Rate |\n|---|---|\n| 1 | d |\n\n"
        f"<!-- /rates -->\nBetween\n{other}"
    )


def test_a_row_without_a_place_is_still_printed(results, capsys):
    with pytest.raises(SystemExit, match="<!-- rates -->"):
        page.Table("rates", ("Size",), ("Rate",)).record(1, 2)
    assert capsys.readouterr().out == "| 1 | 2 |\n"


@pytest.mark.parametrize("table", [each.TABLE for each in (paired, depth, drafts, quality, start_up)])
def test_the_page_has_the_columns_that_are_written(table):
    _, tables, _ = table.split(page.PAGE.read_text())
    assert {lines[0] for lines in tables.values()} == {f"| {' | '.join(table.keys + table.figures)} |"}


def test_only_the_named_parts_run(monkeypatch):
    cases = []
    monkeypatch.setattr(paired, "record", cases.append)
    monkeypatch.setattr(sys, "argv", ["benchmarks", "1.7B", "360M/q4"])
    bench.main()
    assert [case[:3] for case in cases] == [("360M", "q4", 0), *(("1.7B", each, 0) for each in ("none", "q8", "q4"))]


@pytest.mark.parametrize(
    ("arguments", "error"), [("360", "No part is called"), ("accuracy", "needs --text"), ("--text gone", "not a file")]
)
def test_a_wrong_command_measures_nothing(arguments, error, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments.split()])
    with pytest.raises(SystemExit):
        bench.main()
    out, err = capsys.readouterr()
    assert error in err and not out


def test_the_ratio_is_to_the_faster_peer_and_within_rounds():
    rates = [(10, 5, 20), (40, 10, 20), (20, 10, 60)]
    rounds = [paired.Round({"slow": {"r": slow}, "fast": {"r": fast}}, {"r": ours}, 0) for fast, slow, ours in rates]
    assert paired.rate_cells(rounds, "r") == ["20.0", "20.0 fast", "**2.00x**"]


def test_kl_is_from_the_reference():
    reference, logits = torch.randn(2, 5, 7, dtype=torch.float64)
    each = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (reference, logits)))
    assert quality.kl(reference, logits) == pytest.approx(float(each.mean()))


@pytest.mark.slow
def test_accuracy_scores_the_same_tokens_as_the_reference(stand_in, results, monkeypatch):
    for name, value in {"FIRST": 8, "DEPTH": 24, "DEEP": 4, "SETTINGS": [("none", "f32"), ("none", "q4")]}.items():
        monkeypatch.setattr(quality, name, value)
    quality.record("tiny", stand_in, (ROOT / "LICENSE").read_text())
    exact, rounded = ([float(row[column]) for column in (4, 6, 7)] for row in results())
    assert max(exact) < 1e-8 < min(rounded)


@pytest.mark.slow
def test_each_cache_is_measured_at_depth(stand_in, results, monkeypatch):
    monkeypatch.setattr(depth, "bandwidth", lambda: 1e9)
    depth.record(stand_in, depth=32, rounds=1)
    assert [(row[0], len(row)) for row in results()] == [("f16", 5), ("q8", 5), ("q4", 5)]


@pytest.mark.slow
@pytest.mark.parametrize(("more", "same"), [([], "2 of 2"), (["tack "], "0 of 2")])
def test_drafts_report_whether_replies_differ(more, same, tmp_path, results, monkeypatch):
    said = {"none": ["tick "], "auto": ["tick ", *more]}
    models = {draft: write_parrot(tmp_path / draft, pieces) for draft, pieces in said.items()}
    load = kvchat.load
    monkeypatch.setattr(kvchat, "load", lambda _, draft, **settings: load(models[draft], **settings))
    drafts.record("", drafts.Task("Ticking", ["a", "b"], kvchat.Options(temperature=0, max_tokens=8)), pairs=1)
    assert results()[0][-1] == same


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch", "streams", "stall", "draft_model", "sampling"])
def test_a_feature_is_measured(name, parrot, stand_in, monkeypatch, capsys):
    model = parrot("tick ", "tock ", endless=True) if name == "stall" else stand_in
    for module in (features, scheduling):
        monkeypatch.setattr(module, "smol", lambda size: model)
    getattr(features, name)()
    rows = capsys.readouterr().out.splitlines()
    assert rows and all(row.count("|") == 3 for row in rows)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_peer_is_measured(stand_in, results, monkeypatch):
    monkeypatch.setattr(paired, "smol", lambda size: stand_in)
    monkeypatch.setattr(paired, "bandwidth", lambda: 1e9)
    monkeypatch.chdir(ROOT)
    paired.record(paired.Case("tiny", peers=("transformers",), rounds=1))
    (row,) = results()
    assert row[:3] == ["tiny", "exact", "0"] and len(row) == 10 and row[4].endswith(" transformers")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "rows"), [exhaustive("speed tiny", 15), ("sweep tiny --only attention_prefills", 3)]
)
def test_the_gpu_benchmark_is_rehearsed(arguments, rows):
    pytest.importorskip("triton")
    command = [sys.executable, "benchmarks/gpu_check.py", *arguments.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and result.stdout.count("| tiny |") == rows, result.stdout + result.stderr[-3000:]


def test_the_sweep_covers_the_whole_tuning_table():
    pytest.importorskip("triton")
    from benchmarks.gpu.sweep import CHOICES
    from kvchat.backends.cuda.tuning import Tuning

    assert set(CHOICES) == set(Tuning._fields)


@pytest.mark.slow
def test_a_row_that_fails_dies_or_hangs_costs_only_itself(monkeypatch):
    monkeypatch.setattr(supervisor, "ROW_SECONDS", 4)
    good = partial(list, "a")
    work = [good, partial(int, "x"), partial(os._exit, 1), partial(time.sleep, 60), good]
    rows = [supervisor.Row((), each) for each in work]
    first, failed, died, hung, last = supervisor.measured(rows, seconds=100)
    assert first == last == ["a"]
    assert "ValueError" in failed and "died" in died and "within 4 s" in hung
    assert list(supervisor.measured(rows[:1], seconds=0)) == ["not run: the time was up"]
