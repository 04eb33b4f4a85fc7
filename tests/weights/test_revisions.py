"""Which of a model's downloaded revisions runs."""

import os
import shutil

import pytest

from kvchat_weights import CheckpointError, hub
from kvchat_weights.gguf.names import find, models_among


@pytest.mark.parametrize("main", ["has only a config", "was never fetched"])
def test_the_newest_whole_revision_runs_and_is_named(cli, hub_cache, main):
    whole = hub_cache("a/model")
    older = shutil.copytree(whole, whole.with_name("c" * 40), symlinks=True)
    os.utime(older, (0, 0))
    reference = whole.parents[1] / "refs/main"
    reference.unlink()
    if main == "has only a config":
        reference.write_text("b" * 40)
        whole.with_name("b" * 40).mkdir()
        shutil.copy(whole / "config.json", whole.with_name("b" * 40))

    run = cli("complete", "hi", "-m", "a/model", "-n", "1")
    assert run.status == 0 and "revision aaaaaaa," in run.err
    (listed,) = cli("models", "--json").objects
    assert (listed["runs"], listed["revision"]) == (True, whole.name)
    assert "revision" not in cli("complete", "hi", "-m", f"a/model@{older.name}", "-n", "1").err


@pytest.mark.parametrize("model", ["a/model@", "a/model@../../x", "a/model@/etc", "a/model@x@y", "a/model:"])
def test_a_malformed_id_is_refused(model):
    with pytest.raises(CheckpointError, match="a hub id looks like"):
        hub.parse_id(model)


@pytest.mark.parametrize("draft", ["mtp-m", "eagle3-m", "dflash-m", "dspark-m", "MTP/mtp-m"])
def test_a_head_that_drafts_is_not_taken_for_the_model(draft):
    assert find(models_among([f"{draft}-Q8_0.gguf", "x-MTP-Q8_0.gguf"]), "Q8_0") == "x-MTP-Q8_0.gguf"
