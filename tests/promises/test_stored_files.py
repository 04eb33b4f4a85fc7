"""What users stored with a release still opens. Each folder in released/ is named after the commit that wrote it."""

import functools
import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

import kvchat
from kvchat.cli.chat.editor import PrivateHistory
from kvchat_weights.tensors import Tensors
from tests.gguf_files import convert
from tests.models.test_families import FAMILIES
from tests.promises.model import write_stable_checkpoint
from tests.support import BACKENDS, STRATEGIES, assert_logprobs_match

VERSION_1 = Path(__file__).parent / "released/567f409"
VERSION_2 = Path(__file__).parent / "released/40673a5"
DIGESTS = json.loads((VERSION_2 / "config_digests.json").read_text())
GREEDY = kvchat.Options(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def stable(tmp_path_factory):
    return functools.cache(lambda name: write_stable_checkpoint(tmp_path_factory.mktemp("stable"), name))


@pytest.fixture
def model_of(stable, monkeypatch):
    """A cache names the path and times of the weights' file, which no checkout can have. So the model is told them."""

    def model(name, cache):
        stamp = label(cache).partition("-")[0]
        monkeypatch.setattr(Tensors, "current_stamp", lambda self: stamp)
        return stable(name)

    return model


def label(cache):
    with safe_open(cache, "numpy") as file:
        return file.metadata()["model"]


def test_weights_are_identified_as_they_were(tiny, engine, tmp_path):
    path = (tiny / "model.safetensors").resolve()
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_ctime_ns)]
    engine.save_cache(tmp_path / "saved.kv", [5, 6])
    assert label(tmp_path / "saved.kv").startswith(hashlib.sha256(repr(stamps).encode()).hexdigest()[:32])


@pytest.mark.parametrize("release", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
class TestConversations:
    def test_it_is_read_whole_and_loses_nothing_when_it_is_saved_again(self, release, tmp_path):
        transcript = kvchat.Transcript.load(release / "conversation.json")
        assert (transcript.system, transcript.settings, len(transcript.messages)) == ("be brief", {"top_k": 5}, 4)
        transcript.save(tmp_path / "again.json")
        before = json.loads((release / "conversation.json").read_text())
        after = json.loads((tmp_path / "again.json").read_text())
        kept = before.keys() - {"version", "hidden", "context"}
        assert {name: after[name] for name in kept} == {name: before[name] for name in kept}
        assert kvchat.Transcript.load(tmp_path / "again.json") == transcript

    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_it_resumes_with_its_saved_cache(self, release, cli, home, model_of, saved, strategy):
        model, folder = model_of("llama", release / "conversation.kv"), home / "data/conversations"
        folder.mkdir(parents=True)
        shutil.copy(release / "conversation.json", folder / "trip.json")
        shutil.copy(release / "conversation.kv", folder / "trip.safetensors")
        earlier = saved()
        outcome = cli("chat", "--resume", "trip", "-m", model, "-s", strategy, "-n", 3, "--json", stdin="next")
        (reply,) = outcome.objects
        assert reply["cached_tokens"] == {VERSION_1: 69, VERSION_2: 87}[release]  # as that release reuses
        assert_logprobs_match(model, reply, tolerance=0.02)
        assert saved()[:4] == earlier


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cache", [VERSION_1 / "prompt.kv", VERSION_2 / "f16.kv"], ids=["version 1", "version 2"])
def test_a_prompt_cache_is_used(cli, model_of, tmp_path, cache, backend):
    model = model_of("llama", cache)
    path = shutil.copy(cache, tmp_path)
    flags = ["-m", model, "--backend", backend, "--kv-dtype", "f16", "--prompt-cache", path, "-n", 3, "--json"]
    (reply,) = cli("complete", "--raw", "the weather is fine in the north", *flags).objects
    assert reply["cached_tokens"] == len(reply["prompt_ids"]) - 1 > 5
    assert_logprobs_match(model, reply, tolerance=0.02)


def continued(engine, cache):
    """A reply to the stored text and one more token, of which only that token may be computed."""
    ids = engine.load_cache(cache)
    reply = engine.complete([*ids, 100], GREEDY)
    assert reply.cached_tokens == len(ids) > 0
    return reply


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "model", "settings"),
    [
        ("q8.kv", "llama", {"kv_dtype": "q8"}),
        ("q4.kv", "llama", {"kv_dtype": "q4"}),
        # The reply evicts again, and the stored queries vote.
        ("evicted.kv", "two layers", {"kv_dtype": "f32", "strategy": "snapkv:budget=32,block=8,recent=8,pool=1"}),
    ],
)
def test_a_lossy_cache_gives_what_computing_again_gives(model_of, name, model, settings, backend):
    folder = model_of(model, VERSION_2 / name)
    reply = continued(kvchat.load(folder, backend=backend, **settings), VERSION_2 / name)
    expected = kvchat.load(folder, backend=backend, **settings).complete(reply.prompt_ids, GREEDY)
    assert (reply.token_ids, reply.forgotten_tokens) == (expected.token_ids, expected.forgotten_tokens)
    assert reply.logprobs == pytest.approx(expected.logprobs, abs=0.01)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_cache_with_sliding_and_full_layers_is_used(model_of, strategy, backend):
    model = model_of("gemma 3", VERSION_2 / "gemma3.kv")
    engine = kvchat.load(model, strategy=strategy, backend=backend, kv_dtype="f32", context=128)
    reply = continued(engine, VERSION_2 / "gemma3.kv")
    assert_logprobs_match(model, vars(reply))
    several_windows_back = [*reply.prompt_ids[:25], 100]
    assert_logprobs_match(model, vars(engine.complete(several_windows_back, GREEDY)))


@pytest.mark.parametrize(("form", "family"), [(form, family) for form in DIGESTS for family in DIGESTS[form]])
def test_a_configuration_keeps_its_digest_so_that_saved_caches_still_match(checkpoint_of, tmp_path, form, family):
    model_type, changes = FAMILIES[family]
    model = checkpoint_of(model_type, **changes)
    if form == "gguf":
        model = convert(shutil.copytree(model, tmp_path / "source"), tmp_path / "model.gguf")
    engine = kvchat.load(model, context=128 if form == "long context" else 32)
    engine.save_cache(tmp_path / "saved.kv", [5, 6])
    assert label(tmp_path / "saved.kv").rpartition("-")[2] == DIGESTS[form][family]


def test_the_input_history_is_read():
    assert list(PrivateHistory(VERSION_1 / "history").load_history_strings()) == ["two\nlines", "Name a river, né?"]
