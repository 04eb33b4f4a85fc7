"""The benchmarks run. On tiny models their figures mean nothing, so only the tables' shape is checked."""

import importlib
import os
import pkgutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

import benchmarks
from benchmarks import features, paired, scheduling
from benchmarks.gpu import supervisor
from tests.support import exhaustive, write_checkpoint

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("bench"), vocab_size=30000, max_position_embeddings=8192))


def test_every_script_imports():
    names = {each.name for each in pkgutil.iter_modules(benchmarks.__path__)} - {"__main__"}
    assert len([importlib.import_module(f"benchmarks.{name}") for name in names]) >= 9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch", "streams", "stall", "lookup", "batch_lookup", "draft_model", "sampling"])
def test_a_feature_is_measured(name, parrot, stand_in, monkeypatch, capsys):
    model = parrot("tick ", "tock ", endless=True) if name == "stall" else stand_in
    for module in (features, scheduling):
        monkeypatch.setattr(module, "smol", lambda size: model)
    features.table([name])
    rows = capsys.readouterr().out.strip().splitlines()[2:]
    assert rows and all(row.count("|") == 3 for row in rows)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_peer_is_measured(stand_in, monkeypatch, capsys):
    monkeypatch.setattr(paired, "smol", lambda size: stand_in)
    monkeypatch.setattr(paired, "bandwidth", lambda: 1e9)
    monkeypatch.chdir(ROOT)
    paired.table([paired.Case("tiny", "none", 0, ("transformers",), rounds=1)])
    assert capsys.readouterr().out.count("x**") == 2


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
