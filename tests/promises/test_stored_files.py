"""What users stored with a release still opens. The files in released/ were written by commit 567f409."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import kvchat
from kvchat.cli.chat.editor import PrivateHistory
from kvchat.models.identity import identify
from kvchat_weights import open_checkpoint
from kvchat_weights.tensors import Tensors
from tests.promises.model import write_stable_checkpoint
from tests.support import BACKENDS, STRATEGIES, assert_logprobs_match

RELEASED = Path(__file__).parent / "released"


@pytest.fixture(scope="module")
def stable(tmp_path_factory):
    return write_stable_checkpoint(tmp_path_factory.mktemp("stable"))


@pytest.fixture
def model(stable, monkeypatch):
    """A cache names the path and times of the weights' file, which no checkout can have."""
    monkeypatch.setattr(Tensors, "current_stamp", lambda self: "b92723872d809d8234a99ad099e6f8bd")
    return stable


def test_weights_are_identified_as_they_were(stable):
    path = (stable / "model.safetensors").resolve()
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_ctime_ns)]
    assert identify(open_checkpoint(str(stable)).tensors).name == hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]


def test_a_conversation_is_read_whole_and_loses_nothing_when_it_is_saved_again(tmp_path):
    transcript = kvchat.Transcript.load(RELEASED / "conversation.json")
    assert (transcript.system, transcript.settings, transcript.turns) == ("be brief", {"top_k": 5}, 2)
    transcript.save(tmp_path / "again.json")
    before, after = (json.loads(path.read_text()) for path in (RELEASED / "conversation.json", tmp_path / "again.json"))
    assert all(after[name] == before[name] for name in ("model", "system", "messages", "settings"))
    assert kvchat.Transcript.load(tmp_path / "again.json") == transcript


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_chat_resumes_with_its_saved_cache(cli, home, model, saved, strategy):
    folder = home / "data/conversations"
    folder.mkdir(parents=True)
    shutil.copy(RELEASED / "conversation.json", folder / "trip.json")
    shutil.copy(RELEASED / "conversation.kv", folder / "trip.safetensors")
    earlier = saved()
    outcome = cli("chat", "--resume", "trip", "-m", model, "-s", strategy, "-n", 3, "--json", stdin="next")
    (reply,) = outcome.objects
    assert reply["cached_tokens"] == 69  # up to the last reply's half character
    assert_logprobs_match(model, reply, tolerance=0.02)
    assert saved()[:4] == earlier


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prompt_cache_is_used(cli, model, tmp_path, backend):
    path = shutil.copy(RELEASED / "prompt.kv", tmp_path)
    flags = ["-m", model, "--backend", backend, "--kv-dtype", "f16", "--prompt-cache", path, "-n", 3, "--json"]
    (reply,) = cli("complete", "--raw", "the weather is fine in the north", *flags).objects
    assert reply["prompt_ids"] == json.loads((RELEASED / "complete.json").read_text())["prompt_ids"]
    assert reply["cached_tokens"] == len(reply["prompt_ids"]) - 1
    assert_logprobs_match(model, reply, tolerance=0.02)


def test_the_input_history_is_read():
    assert list(PrivateHistory(RELEASED / "history").load_history_strings()) == ["two\nlines", "Name a river, né?"]
