"""`kvchat models`, short names, and defaults from the environment."""

import json
import os
import shutil
import sys

import pytest

import kvchat
from kvchat.api import catalogue
from tests.support import edit_json, exhaustive


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_model_is_listed_with_its_family_size_and_whether_it_runs(cli, hub_cache, tiny, editable):
    assert cli("models").out == ""
    hub_cache("acme/good")
    (hub_cache("acme/half") / "model.safetensors").unlink()
    (hub_cache("acme/cut") / "model.safetensors").write_bytes(b"\0" * 9)
    (hub_cache("acme/refless").parent.parent / "refs/main").write_bytes(bytes(40))
    edit_json(editable / "config.json", model_type="bert\x1b[2J")
    hub_cache("bert-base", editable)

    found = {row["id"]: row for row in cli("models", "--json").objects}
    assert [name for name, row in found.items() if row["runs"]] == ["acme/good", "acme/refless"]
    size = sum(path.stat().st_size for path in tiny.iterdir()) + 40
    assert (found["acme/good"]["family"], found["acme/good"]["size_bytes"]) == ("llama", size)
    reasons = {"acme/half": "partly", "acme/cut": "damaged", "bert-base": "architecture"}
    assert all(reason in found[name]["problem"] for name, reason in reasons.items())
    assert found["bert-base"]["problem"].startswith("bert-base ")
    shown = cli("models").out
    assert len(shown.splitlines()) == 5 and "\x1b" not in shown and shown.count("does not run:") == 3


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("1b-i", "acme/Llama-1B-Instruct"),
        ("llama-1b", "acme/Llama-1B"),
        ("OTHER", "other/Qwen"),
        ("qwen", "other/Qwen"),
    ],
)
def test_a_part_of_a_name_finds_its_model(cli, hub_cache, home, name, meant):
    for repo in ("acme/Llama-1B", "acme/Llama-1B-Instruct", "other/Qwen"):
        hub_cache(repo)
    assert cli("chat", "-m", name, "--draft", name, "-n", 1, "--save", "a", stdin="hi").status == 0
    assert json.loads((home / "data/conversations/a.json").read_text())["model"] == meant
    assert kvchat.load(name).converse().send("hi", kvchat.Options(max_tokens=1)).token_ids


def test_a_name_that_fits_none_or_several_is_refused(cli, hub_cache, tiny, tmp_path, monkeypatch):
    hub_cache("acme/small-Instruct")
    weights = hub_cache("acme/large-Instruct") / "model.safetensors"
    cli("complete", "hi", "-m", "instruct").assert_refused(1, "acme/large-Instruct, acme/small-Instruct")
    cli("complete", "hi", "-m", "huge").assert_refused(1, "no downloaded model", "kvchat models")
    cli("complete", "hi", "-m", "acme/small").assert_refused(1, "acme/small is not cached")  # a base model's own id
    weights.unlink()
    assert cli("complete", "hi", "-m", "instruct", "-n", 1).status == 0

    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()
    cli("complete", "hi", "-m", "small").assert_refused(1, "small has neither")  # a folder comes first


def test_deleting_touches_only_that_model(cli, hub_cache, home, tmp_path):
    # All three have one revision hash, as a duplicated model has.
    folders = {name: hub_cache(name).parent.parent for name in ("a/model", "b/model", "b/model-2")}
    for name in ("a/model", "b/model"):
        cli("complete", "hi", "-n", 1, "-q", "q8", "-m", name)
    (folders["b/model"] / "refs/main").write_text("b" * 40)  # what was quantised is now an earlier revision
    kept = files_under(folders["a/model"]) | files_under(folders["b/model-2"])

    cli("models", "--delete", "model-2").assert_refused(2, "whole id: b/model-2")
    for bad in ("", "..", "b--model", "b/model/.."):
        cli("models", "--delete", "b/model", "--delete", bad).assert_refused(2, "No downloaded model")
    assert folders["b/model"].exists()

    done = cli("models", "--delete", "b/model", "--yes")
    assert done.status == 0 and done.err.count(" kB, in ") == 2 and str(folders["b/model"]) in done.err
    assert files_under(tmp_path / "hub") == kept
    assert len(list((home / "cache/weights").iterdir())) == 1
    assert "Quantising" not in cli("complete", "hi", "-n", 1, "-q", "q8", "-m", "a/model").err


def test_a_damaged_model_is_deleted_and_a_linked_one_only_unlinked(cli, hub_cache, tmp_path):
    damaged = hub_cache("a/damaged").parent.parent
    shutil.rmtree(damaged / "snapshots")
    linked = hub_cache("a/linked").parent.parent
    linked.symlink_to(elsewhere := linked.rename(tmp_path / "elsewhere"))
    before = files_under(elsewhere)
    done = cli("models", "--delete", "a/damaged", "--delete", "a/linked", "-y")
    assert done.status == 0 and "only its link" in done.err
    assert list((tmp_path / "hub").iterdir()) == [] and files_under(elsewhere) == before


@pytest.mark.parametrize("command", [["models", "--delete", "a/model"], ["cache", "--clear"]], ids=str)
def test_only_a_yes_deletes(cli, hub_cache, home, command):
    hub_cache("a/model")
    cli("complete", "hi", "-n", 1, "-q", "q8", "-m", "a/model")
    stored = files_under(home / "cache/weights")
    for answer in ("n\n", "", "\n", "yesterday\n", "no\nyes\n", b"\xff"):
        outcome = cli(*command, stdin=answer)
        assert outcome.status == 2 and "add --yes" in outcome.err
        assert files_under(home / "cache/weights") == stored != {} and "runs" in cli("models").out
    assert cli(*command, stdin="Yes\r\n").status == 0 and not files_under(home / "cache/weights")
    cli(command[0], "--yes").assert_refused(2, command[1])


def test_a_question_takes_only_its_own_line_of_stdin(cli, hub_cache, monkeypatch):
    hub_cache("a/model")
    left = []
    monkeypatch.setattr(catalogue, "delete", lambda repo: left.append(os.read(0, 100)))
    assert cli("models", "--delete", "a/model", stdin="y\nnext\n").status == 0 and left == [b"next\n"]


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["", exhaustive("y")])
def test_on_a_terminal_deleting_asks_first(terminal, hub_cache, answer):
    snapshot = hub_cache("a/model")
    screen = terminal("models", "--delete", "a/model", launcher=[sys.executable, "-m", "kvchat"])
    screen.wait_for("Go on?")
    assert snapshot.exists() and " kB" in screen.text
    screen.type(f"{answer}\r")
    assert screen.status() == 0 and snapshot.exists() == (answer != "y")


def test_variables_are_defaults_that_flags_overrule(cli, monkeypatch):
    variables = {"STRATEGY": "static-masked", "QUANTIZE": "q8", "KV_DTYPE": "bf16", "CONTEXT": "77", "THREADS": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"KVCHAT_{name}", value)
    shown = cli("chat", "--no-save", stdin="/stats").err
    assert all(each in shown for each in ("static-masked, bf16", "q8 weights", "of 77 tokens", "1 thread\n"))
    assert "paged, bf16" in cli("chat", "--no-save", "-s", "paged", stdin="/stats").err
