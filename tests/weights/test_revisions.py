"""Which of a model's downloaded revisions runs."""

import os
import shutil

import pytest

from kvchat_weights import CheckpointError, hub
from kvchat_weights.gguf.names import find, models_among
from tests.gguf_files import convert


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
    assert "revision aaaaaaa," in cli("complete", "hi", "--draft", "a/model", "-n", "1").err
    named = cli("complete", "hi", "-m", "a/model@ccccccc", "-n", "1")  # as short as `models` shows it
    assert named.status == 0 and "revision" not in named.err


def test_a_gguf_file_of_another_revision_is_named(cli, hub_cache, editable, tmp_path):
    (folder := tmp_path / "files").mkdir()
    convert(editable, folder / "m-F32.gguf")
    (hub_cache("a/m-GGUF", folder).parents[1] / "refs/main").write_text("b" * 40)
    run = cli("complete", "hi", "-m", "a/m-GGUF", "-n", "1")
    assert run.status == 0 and "revision aaaaaaa," in run.err and "--pull a/m-GGUF:m-F32.gguf" in run.err
    assert "revision" not in cli("complete", "hi", "-m", "a/m-GGUF@aaaaaaa:f32", "-n", "1").err


def test_a_branch_alone_is_listed_and_is_resumed_by_its_name(cli, hub_cache):
    references = hub_cache("a/model").parents[1] / "refs"
    (references / "main").rename(references / "dev")
    assert "Name a/model@dev" in cli("models").out
    assert cli("chat", "-m", "model@dev", "--save", "c", "-n", "1", stdin="hi").status == 0
    assert "a/model@dev" in cli("chat", "--resume", "c", stdin="/stats").err


@pytest.mark.parametrize("model", ["a/model@", "a/model@../../x", "a/model@/etc", "a/model@x@y", "a/model:"])
def test_a_malformed_id_is_refused(model):
    with pytest.raises(CheckpointError, match="a hub id looks like"):
        hub.parse_id(model)


@pytest.mark.parametrize("draft", ["mtp-m", "eagle3-m", "dflash-m", "dspark-m", "MTP/mtp-m"])
def test_a_head_that_drafts_is_not_taken_for_the_model(draft):
    assert find(models_among([f"{draft}-Q8_0.gguf", "x-MTP-Q8_0.gguf"]), "Q8_0") == "x-MTP-Q8_0.gguf"
