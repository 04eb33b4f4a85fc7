"""No finished turn and no file of the user's is lost without a word."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tarfile
from functools import partial

import pytest

import kvchat
from kvchat.system import storage
from kvchat_strategies.block_mask_sliced import BlockMaskSliced
from tests.faults import STRUCK, fill_the_disk, strike_at
from tests.support import exhaustive

SHORT = ["-n", 3, "--ignore-eos", "--seed", 1, "--json"]
KVCHAT = [sys.executable, "-m", "kvchat"]


def questions_in(home):
    paths = (home / "data/conversations").glob("*.json")
    return {message["content"] for path in paths for message in kvchat.Transcript.load(path).messages[::2]}


CHAT_FAULTS = ["kill -9", "hang-up", "full disk"]


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, *map(exhaustive, range(1, 6))])
def test_a_fault_at_each_file_operation_of_a_chat(terminal, cli, tmp_path, monkeypatch, offset):
    """At one offset, every second operation meets one of the three faults. At all six, each meets each."""
    for number in itertools.count(offset % 2, 2):
        fault = CHAT_FAULTS[(number + offset) % 3]
        (folder := tmp_path / f"run {number}").mkdir()
        monkeypatch.setenv("KVCHAT_HOME", str(folder))
        kvchat.Transcript(messages=[{"role": role, "content": "old"} for role in ("user", "assistant")]).save(
            folder / "data/conversations/old.json"
        )
        lines = ["one", "/save kept", f"/export {folder}/out.json", "/load old", "two", "/exit"]
        screen = terminal("chat", *SHORT, prepare=partial(strike_at, fault, number, str(folder)))
        screen.wait_for_prompt()
        screen.type("\r".join(lines) + "\r")
        status = screen.status()
        if STRUCK not in screen.raw:
            break
        assert "unexpected" not in screen.raw and "Traceback" not in screen.raw, screen.text
        finished = {"old", *["one", "two"][: len(screen.objects)]}
        if not finished <= questions_in(folder):
            assert fault == "full disk" and "not saved" in screen.text and "old" in questions_in(folder), screen.text
        if fault == "hang-up":
            assert status == 129 and not list(folder.rglob("*.tmp")), screen.text
            assert not screen.objects or list(folder.rglob("*.safetensors"))
        exported = folder / "out.json"
        if exported.exists():
            assert len(json.loads(exported.read_text())) == 2
        assert cli("chat", "--resume", *SHORT, stdin="later").status == 0 and not list(folder.glob("*/**/*.tmp"))
    assert number > 15 and status == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill -9", "full disk"])
def test_a_fault_at_each_file_operation_of_a_prompt_cache(terminal, cli, tmp_path, fault):
    (folder := tmp_path / "mine").mkdir()
    flags = ["--raw", "--prompt-cache", folder / "kv", *SHORT]
    for number in itertools.count():
        cli("complete", "the old prompt", *flags)
        screen = terminal("complete", "a new one", *flags, prepare=partial(strike_at, fault, number, str(folder)))
        status = screen.status()
        if STRUCK not in screen.raw:
            break
        assert "unexpected" not in screen.raw and (status != 1 or "Cannot write" in screen.text)
        old, new = (cli("complete", text, *flags) for text in ("the old prompt", "a new one"))
        assert "damaged" not in old.err + new.err and os.listdir(folder) == ["kv"]
    assert number >= 2


def test_a_draft_is_removed_with_all_in_it_but_not_while_it_is_written(tmp_path):
    (killed := tmp_path / ".kv~abcd1234.tmp").mkdir()
    (killed / ".tmpXYZ123").write_text("safetensors' own temporary file")
    (tmp_path / ".kv~notes.tmp").write_text("the user's")
    with storage.replacing(tmp_path / "kv") as draft:
        draft.write_text("new")
        storage.remove_temporaries(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".kv~notes.tmp", "kv"] and (tmp_path / "kv").read_text() == "new"


def test_an_archive_that_holds_a_cache_is_not_one(cli, tmp_path):
    cli("complete", "hello", *SHORT, "--prompt-cache", tmp_path / "kv")
    with tarfile.open(archive := tmp_path / "backup.tar", "w") as file:
        file.add(tmp_path / "kv", "kv")
    before = archive.read_bytes()
    cli("complete", "other", *SHORT, "--prompt-cache", archive).assert_refused(2, "not a prompt cache")
    assert archive.read_bytes() == before


@pytest.mark.slow
def test_only_kvchats_own_files_are_deleted_from_its_folders(cli, home, monkeypatch):
    theirs = [home / "cache/weights/mine/model.bin", home / "cache/self-check/notes.json"]
    theirs.append(home / "data/conversations/adapter.safetensors")
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("x" * 10_000)
    monkeypatch.setenv("KVCHAT_KV_BUDGET_MB", "0.01")
    assert cli("chat", "-q", "q8", *SHORT, stdin="hello").status == 0
    cli("chat", "--save", "adapter").assert_refused(2, "another name")
    assert cli("doctor").status == cli("cache", "--clear", "-y").status == 0
    assert all(path.read_text() == "x" * 10_000 for path in theirs) and cli("cache").out.split()[:2] == ["0", "B"]


def test_a_name_is_replaced_only_if_kvchat_chose_it(cli, home):
    def names():
        return sorted(path.stem for path in (home / "data/conversations").glob("*.json"))

    cli("chat", *SHORT, stdin="one")
    cli("chat", "--resume", *SHORT, stdin="/save first")
    assert names() == ["first"]
    cli("chat", "--save", "2027-01-02-0900", *SHORT, stdin="one\n/save other")
    cli("chat", "--resume", "2027-01-02-0900", *SHORT, stdin="/save third")
    assert names() == ["2027-01-02-0900", "first", "other", "third"]
    before = names()
    cli("chat", *SHORT, stdin="one")
    (automatic,) = set(names()) - set(before)
    (home / f"data/conversations/{automatic}.json").rename(home / "data/conversations/moved.json")
    cli("chat", "--resume", "moved", *SHORT, stdin="/save copy")
    assert {"moved", "copy"} < set(names())


def test_beside_a_conversation_a_damaged_cache_is_replaced_but_other_tensors_are_not(cli, home, tiny):
    path = home / "data/conversations/a.safetensors"
    cli("chat", "--save", "a", *SHORT, stdin="one")
    path.write_text("damaged")
    cli("chat", "--resume", *SHORT, stdin="two")
    assert cli("chat", "--resume", *SHORT, stdin="three").objects[0]["cached_tokens"] > 0
    path.write_bytes(weights := (tiny / "model.safetensors").read_bytes())
    assert "not a KV cache" in cli("chat", "--resume", *SHORT, stdin="four").err
    assert cli("cache", "--clear", "-y").status == cli("conversations", "--delete", "a", stdin="y").status == 0
    assert path.read_bytes() == weights


@pytest.mark.slow
def test_on_a_full_disk_a_cleared_turn_is_reported_and_an_export_leaves_no_file(terminal, tmp_path):
    screen = terminal("chat", "--save", "x", *SHORT, prepare=fill_the_disk)
    screen.enter("one")
    assert "Cannot write" in screen.enter(f"/export {tmp_path}/out.md") and os.listdir(tmp_path) == ["home"]
    assert "are not saved" in screen.enter("/clear") and screen.leave() == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, exhaustive(signal.SIGHUP)])
def test_a_piped_chat_saves_its_cache_when_it_is_told_to_end(tiny, home, number):
    command = [*KVCHAT, "chat", "-m", tiny, "--save", "kept", *map(str, SHORT)]

    def prepare():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a background job
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=prepare) as process:
        process.stdin.write(b"hello\n")
        process.stdin.flush()
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert (home / "data/conversations/kept.safetensors").exists()


def test_stored_results_outlast_chmod_and_touch_but_not_an_edit_that_keeps_the_time(cli, editable, home, tmp_path):
    def run():
        return cli("complete", "hello", "-m", editable, "-q", "q8", "--prompt-cache", tmp_path / "kv", *SHORT)

    weights = editable / "model.safetensors"
    run()
    weights.chmod(0o640)
    weights.touch()
    again = run()
    assert "Quantising" not in again.err and again.objects[0]["cached_tokens"] > 0
    before, data = weights.stat(), bytearray(weights.read_bytes())
    data[len(data) // 2] ^= 1
    weights.write_bytes(data)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = run()
    assert "Quantising" in edited.err and edited.objects[0]["cached_tokens"] == 0
    assert len(os.listdir(home / "cache/weights")) == 1


def test_two_masks_that_are_lambdas_never_share_a_cache(tiny, tmp_path):
    first, second = (
        kvchat.load(tiny, strategy=BlockMaskSliced(mask_mod=mask))
        for mask in (lambda b, h, q, k: q - k < 3, lambda b, h, q, k: q - k < 9)
    )
    first.save_cache(tmp_path / "kv", first.encode("the weather in the north"))
    assert second.load_cache(tmp_path / "kv") == []
