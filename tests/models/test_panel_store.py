"""The file of packed weights that `kvchat complete` maps."""

import os
import shutil

import pytest
import torch

import kvchat
from kvchat.backends.native import _core
from kvchat.models import panel_store
from kvchat.models.quantization.model import QuantizedWeights
from tests.support import edit_json, write_checkpoint


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(panel_store, "MIN_BYTES", 0)


@pytest.fixture
def packed(home):
    return lambda: sorted((home / "cache/packed").glob("*"))


@pytest.fixture
def answer(cli):
    def logprobs(*flags):
        outcome = cli("complete", "hi", "-n", 3, "--temperature", 0, "--json", *flags)
        assert outcome.status == 0, outcome.err
        return outcome.objects[0]["logprobs"]

    return logprobs


def in_memory(model, quantize="none"):
    return kvchat.load(model, quantize=quantize).complete("hi", kvchat.Options(max_tokens=3, temperature=0)).logprobs


@pytest.mark.parametrize("quantize", ["none", "q8", "q4"])
def test_a_second_start_packs_nothing_and_answers_alike(answer, packed, tmp_path, monkeypatch, quantize):
    model = write_checkpoint(tmp_path / "model", "qwen2")  # it has biases
    expected = in_memory(model, quantize)
    assert packed() == [] and answer("-m", model, "-q", quantize) == expected
    monkeypatch.delattr(_core, "interleave")
    monkeypatch.delattr(QuantizedWeights, "take")
    assert answer("-m", model, "-q", quantize) == expected and len(packed()) == 1


def test_changed_weights_and_a_damaged_file_are_packed_again(answer, packed, editable, tmp_path):
    first = answer("-m", editable)
    (path,) = packed()
    whole = path.read_bytes()
    for damaged in (whole[:-999] + bytes(999), whole[:-1], b""):
        path.write_bytes(damaged)
        assert answer("-m", editable) == first and path.read_bytes() == whole
    shutil.copy(write_checkpoint(tmp_path / "other", dtype=torch.half) / "model.safetensors", editable)
    assert answer("-m", editable) == in_memory(editable) != first and packed() == [path]


def test_the_least_recently_used_file_makes_room(answer, packed, tiny, tmp_path, monkeypatch):
    a, b, c = (shutil.copytree(tiny, tmp_path / name) for name in "abc")
    answer("-m", a)
    answer("-m", b)
    for age, path in enumerate(packed()):
        os.utime(path, (age, age))
    monkeypatch.setenv(panel_store.BUDGET_VARIABLE, str(2.5 * path.stat().st_size / 1e6))
    answer("-m", a)
    answer("-m", c)
    assert [path.name[0] for path in packed()] == ["a", "c"]


def test_without_room_it_still_runs(answer, cli, packed, tiny, home, monkeypatch):
    expected = in_memory(tiny)
    with monkeypatch.context() as patch:
        patch.setattr(panel_store, "DISK_SHARE", 0)
        assert answer() == expected and packed() == []
    (home / "cache/packed").rmdir()
    (home / "cache/packed").touch()
    assert answer() == expected
    (home / "cache/packed").unlink()
    assert answer() == expected and packed()
    monkeypatch.setenv(panel_store.BUDGET_VARIABLE, "0")
    assert answer() == expected and packed() == []
    monkeypatch.setenv(panel_store.BUDGET_VARIABLE, "lots")
    cli("complete", "hi").assert_refused(2, panel_store.BUDGET_VARIABLE)


def test_it_goes_with_the_cache_or_with_its_model(answer, cli, packed, hub_cache):
    hub_cache("acme/model")
    for command in (["cache", "--clear"], ["models", "--delete", "acme/model"]):
        answer("-m", "acme/model")
        (path,) = packed()
        outcome = cli(*command, "--yes")
        assert path.name in outcome.out + outcome.err and packed() == []


@pytest.mark.parametrize("quantize", ["none", "q8"])
def test_stored_rows_follow_a_config_that_orders_them_anew(answer, tmp_path, quantize):
    model = write_checkpoint(tmp_path / "model", "phi3")
    answer("-m", model, "-q", quantize)
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    edit_json(model / "config.json", rope_parameters=rope)
    assert answer("-m", model, "-q", quantize) == in_memory(shutil.copytree(model, tmp_path / "copy"), quantize)
