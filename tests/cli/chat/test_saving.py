import errno
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import kvchat
from tests.support import TEMPLATE, edit_json

SHORT = ["-n", 4, "--ignore-eos", "--seed", 1, "--json"]
VERSION_1 = {
    "version": 1,
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "system": "be brief",
    "messages": [
        {"role": "user", "content": "forgotten"},
        {"role": "assistant", "content": "yes"},
        {"role": "user", "content": "café?"},
        {"role": "assistant", "content": "no"},
    ],
    "settings": {"max_tokens": 2, "stop": ["END"]},
    "hidden": 2,
    "context": 512,
}


@pytest.fixture
def folder(home):
    return home / "data/conversations"


@pytest.fixture
def chat(cli):
    return lambda *flags, stdin="hello": cli("chat", *SHORT, *flags, stdin=stdin)


def test_a_version_1_file_opens_whole(cli, engine, folder, saved):
    folder.mkdir(parents=True)
    for context, seen in ((512, 2), (1024, 0)):
        (folder / "old.json").write_text(json.dumps(VERSION_1))
        outcome = cli("chat", "--resume", "old", "--json", "--ignore-eos", "-c", context, stdin="more")
        messages = [*VERSION_1["messages"][seen:], {"role": "user", "content": "more"}]
        assert outcome.objects[0]["prompt_ids"] == engine.encode(messages, system="be brief")
        assert len(outcome.objects[0]["token_ids"]) == 2 and "was held with HuggingFaceTB" in outcome.err
        assert saved()[:5] == ["forgotten", "yes", "café?", "no", "more"]


def test_resuming_equals_never_having_left(chat, tiny, monkeypatch):
    lines = ["/system hush", "/set top-k 3", *(f"turn {turn}" for turn in range(12))]
    unbroken = chat("--no-save", "-c", 160, stdin="\n".join(lines)).objects
    chat("-c", 160, stdin="\n".join(lines[:-1]))
    monkeypatch.delenv("KVCHAT_MODEL")  # the conversation knows its model
    (resumed,) = chat("--resume", "-c", 160, stdin=lines[-1]).objects
    assert all(resumed[key] == unbroken[-1][key] for key in ("prompt_ids", "token_ids", "cached_tokens"))


def test_only_the_owner_can_read_what_is_stored(chat, home):
    before = os.umask(0)
    try:
        chat()
    finally:
        os.umask(before)
    stored = [home / "data", *(home / "data").rglob("*")]
    assert {".json", ".safetensors"} <= {path.suffix for path in stored}
    assert not any(path.stat().st_mode & 0o077 for path in stored)


@pytest.mark.parametrize(
    "name", ["../up", "/abs", "a/b", "a\\b", "..", ".hidden", "", "x" * 300, "a\nb", "a\x1b", "a "]
)
def test_a_name_cannot_escape_the_folder(chat, cli, home, name):
    for outcome in (chat("--save", name), chat("--resume", name), cli("conversations", "--delete", name)):
        outcome.assert_refused(2, "cannot name")
    assert not home.exists()


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\xff",
        json.dumps(VERSION_1)[:-20],
        "[]",
        "[" * 100_000,
        *(
            json.dumps(VERSION_1 | change)
            for change in (
                {"version": 99},
                {"messages": VERSION_1["messages"][:3]},
                {"messages": VERSION_1["messages"][::-1]},
                {"messages": [1, 2]},
                {"system": 4},
                {"hidden": 40},
                {"settings": {"colour": 1}},
                {"settings": {"top_p": 5}},
            )
        ),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_damaged_file_is_reported_and_left_alone(chat, cli, folder, content):
    folder.mkdir(parents=True)
    (file := folder / "bad.json").write_text(content, "latin-1")
    for flags in (["--resume", "bad"], ["--resume"], ["--save", "bad"]):
        chat(*flags).assert_refused(2, "bad")
    outcome = chat(stdin="hello\n/load bad\n/save bad\nagain")
    assert outcome.objects[1]["cached_tokens"] > 0 and outcome.err.count("Error:") == 2
    listed = cli("conversations").out.splitlines()
    assert len(listed) == 2 and "bad.json" in listed[1] and file.read_text("latin-1") == content


@pytest.mark.slow
def test_two_chats_at_once_never_overwrite_each_other(terminal, cli, saved, folder):
    first = terminal("chat", "--save", "shared", *SHORT)
    first.enter("start")
    second, third, fourth = (terminal("chat", *flags, *SHORT) for flags in (["--resume", "shared"], [], []))
    for screen, text in ((second, "second"), (first, "first"), (third, "third"), (fourth, "fourth")):
        screen.enter(text)
    cli("conversations", "--delete", "shared", "-y").assert_refused(2, "open in another chat")
    assert "goes on as shared-2" in second.text
    questions = sorted(saved(path.stem)[::2] for path in folder.glob("*.json"))
    assert questions == [["fourth"], ["start", "first"], ["start", "second"], ["third"]]


def test_save_load_and_clear_lose_nothing(chat, saved, folder):
    lines = [
        "one",
        "/save café 1",
        "two",
        "/save copy",
        "three",
        "/clear",
        "four",
        "/load café 1",
        "five",
        "/load café 1",
    ]
    outcome = chat(stdin="\n".join(lines))
    assert outcome.status == 0 and outcome.objects[-1]["cached_tokens"] > len(outcome.objects[0]["prompt_ids"])
    assert saved("café 1")[::2] == ["one", "two", "five"] and saved("copy")[::2] == ["one", "two", "three"]
    assert saved("2*")[::2] == ["four"] and len(list(folder.glob("*.safetensors"))) == 3


def test_no_save_changes_nothing_unless_told_to_save(chat, saved, folder):
    chat("--save", "a")
    before = {path: path.read_bytes() for path in folder.glob("a.*")}
    assert chat("--resume", "--no-save", stdin="more\n/save b\nunsaved").objects[0]["cached_tokens"] > 0
    assert before == {path: path.read_bytes() for path in before} and saved("b")[::2] == ["hello", "more"]
    chat("--no-save", "--save", "c").assert_refused(2, "contradict")


def test_leaving_never_claims_that_unsaved_turns_are_saved(chat, saved, monkeypatch):
    outcome = chat("--no-save", stdin="one\n/save kept\ntwo\n/clear")
    assert "are not saved" in outcome.err and "is saved as" not in outcome.err
    failures = [OSError(errno.ENOSPC, "No space left on device")]
    monkeypatch.setattr(os, "fsync", Mock(side_effect=[*failures, None, None]))
    assert "is saved as later" in chat("--save", "later", stdin="one\n/clear").err and saved("later")[0] == "one"


def test_a_model_is_recorded_only_once_it_has_answered(chat, folder, editable, tiny):
    chat("--save", "a")
    assert f"{editable}, exact weights" in chat("-m", editable, stdin="/load a\n/set top-k 3\n/stats").err
    assert json.loads((folder / "a.json").read_text())["model"] == str(tiny)


def test_conversations_are_listed_and_deleted(chat, cli, folder):
    chat("--resume").assert_refused(2, "no saved conversation")
    for name in ("trip", "work"):
        chat("--save", name, stdin=f"about {name}")
    assert [line.split()[::4] for line in cli("conversations").out.splitlines()] == [["work", "turn"], ["trip", "turn"]]
    cli("conversations", "--delete", "work", "--delete", "trpi").assert_refused(2, "Did you mean trip?")
    assert cli("conversations", "--delete", "work", stdin="n").status == 2 and (folder / "work.json").exists()
    assert cli("conversations", "--delete", "work", "--yes").status == 0
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["trip.json", "trip.safetensors"]
    assert "trip.safetensors" in cli("cache", "--clear", "-y").out
    assert [p.name for p in folder.glob("[!.]*")] == ["trip.json"]


def test_saved_caches_keep_to_their_budget(chat, folder, monkeypatch):
    chat("--save", "a", stdin="q" * 500)
    monkeypatch.setenv("KVCHAT_KV_BUDGET_MB", str(2.5 * (folder / "a.safetensors").stat().st_size / 1e6))
    for name in "bc":
        chat("--save", name, stdin="q" * 500)
    assert sorted(path.stem for path in folder.glob("*.safetensors")) == ["b", "c"]
    monkeypatch.setenv("KVCHAT_KV_BUDGET_MB", "0")
    assert chat("--resume", "a").status == 0 and len(list(folder.glob("*.safetensors"))) == 2
    monkeypatch.setenv("KVCHAT_KV_BUDGET_MB", "0.001")
    assert "Not saving the KV cache" in chat("--save", "d").err and not list(folder.glob("*.safetensors"))
    assert len(list(folder.glob("*.json"))) == 4
    monkeypatch.setenv("KVCHAT_KV_BUDGET_MB", "lots")
    chat().assert_refused(2, "KVCHAT_KV_BUDGET_MB")


def test_a_full_disk_costs_neither_the_reply_nor_the_saved_turns(chat, saved, monkeypatch):
    def full(handle):
        raise OSError(errno.ENOSPC, "No space left on device")

    chat("--save", "a")
    monkeypatch.setattr(os, "fsync", full)
    outcome = chat("--resume", "a", stdin="one\ntwo")
    assert (outcome.status, len(outcome.objects), saved()[::2]) == (1, 2, ["hello"]) and "No space" in outcome.err
    assert chat().status == 0  # nobody asked for that one to be saved


@pytest.mark.slow
def test_a_home_that_cannot_be_written_does_not_stop_the_chat(terminal, home, editable):
    shutil.copy(editable / "config.json", home)  # a file where the folder should be
    screen = terminal("chat", *SHORT)
    assert all("--no-save" in screen.enter(text) for text in ("one", "two"))
    assert screen.leave() == 0 and len(screen.objects) == 2 and screen.text.count("input history") == 1


def test_resuming_brings_back_the_model_flags_unless_a_flag_or_variable_overrules(chat, monkeypatch):
    chat("--save", "x", "-q", "q4", "--kv-dtype", "f32", "-c", 300, stdin="hello\n/strategy paged:page_size=8")
    bare = chat("--resume", "x", stdin="more\n/stats")
    assert all(words in bare.err for words in ("q4 weights", "paged:page_size=8, f32", "of 300 tokens"))
    assert bare.objects[0]["cached_tokens"] > 0
    assert "held with --strategy paged:page_size=8 --quantize q4" in chat("--no-save", stdin="/load x").err
    monkeypatch.setenv("KVCHAT_CONTEXT", "400")
    overruled = chat("--resume", "x", "-q", "none", stdin="/stats").err
    assert all(words in overruled for words in ("exact weights", "paged:page_size=8, f32", "of 400 tokens"))


def test_a_file_can_choose_only_an_installed_strategy(chat, folder):
    chat("--save", "x")
    edit_json(folder / "x.json", model_settings={"strategy": "antigravity:Fly"})
    outcome = chat("--resume", "x")
    assert outcome.objects[0]["strategy"] == "paged" and "not installed" in outcome.err


TOOLS = json.dumps([{"type": "function", "function": {"name": name}} for name in ("north", "south")])
TOOL_TEMPLATE = "{{ tools | tojson }}{{ greeting }}<tool_call>" + TEMPLATE


@pytest.mark.parametrize(
    "flags",
    [
        ["--choice", "yes", "--choice", "no"],
        ["--schema", '{"type": "boolean"}'],
        ["--regex", "[0-9]{3}"],
        ["--tools", TOOLS, "--tool-choice", "south", "--one-tool-call"],
        ["--temp", 2, "--top-k", 9, "--presence-penalty", 2, "--stop", "e", "--ignore-eos"],
        ["--template-var", "greeting=Hello there"],
    ],
    ids=lambda flags: flags[0],
)
def test_flags_that_shape_replies_come_back(cli, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    Path("template").write_text(TOOL_TEMPLATE)
    flags = ["--json", "-n", 12, "--seed", 1, "--chat-template", "template", *flags]
    unbroken = cli("chat", "--no-save", *flags, stdin="one\ntwo").objects[1]
    cli("chat", "--save", "c", *flags, stdin="one")
    (resumed,) = cli("chat", "--resume", "c", "--json", "--chat-template", tmp_path / "template", stdin="two").objects
    assert (resumed["prompt_ids"], resumed["token_ids"]) == (unbroken["prompt_ids"], unbroken["token_ids"])


def test_a_saved_chat_cannot_have_a_file_read(cli, folder, tiny, tmp_path):
    (private := tmp_path / "private").write_text("zq4821" + TOOL_TEMPLATE)
    cli("chat", "--save", "c", "-n", 1, "--chat-template", private, stdin="one")
    resumed = cli("chat", "--resume", "--json", stdin="two")
    assert "name it with --chat-template" in resumed.err
    assert "zq4821" not in kvchat.load(tiny).decode(resumed.objects[0]["prompt_ids"])
    private.write_text(TOOLS)
    for setting in ("tools", "schema"):
        stored = json.loads((folder / "c.json").read_text()) | {"settings": {setting: str(private)}}
        (folder / "c.json").write_text(json.dumps(stored))
        cli("chat", "--resume", stdin="three").assert_refused(2, "damaged")


def test_a_flag_or_set_overrules_a_saved_one_from_then_on(cli):
    def resume(*flags, stdin="more"):
        return cli("chat", "--resume", *flags, stdin=stdin)

    cli("chat", "--choice", "yes", "--json", "--top-logprobs", 1, stdin="hello")
    assert resume("--regex", "no").out == resume().out == "no\n"
    resume("--ignore-eos").assert_refused(2, "--regex", "/set")
    assert resume("--choice", "a", stdin="more\n/set choice b\nmore").out == "a\nb\n"
    assert "top_logprobs" not in resume("--json").objects[0]


def test_saved_tools_can_be_chosen_among_and_removed(cli, folder, tmp_path):
    def settings(*flags, stdin="more"):
        assert cli("chat", "-n", 1, *flags, stdin=stdin).status == 0
        return kvchat.Transcript.load(folder / "c.json").options()

    (template := tmp_path / "template").write_text(TOOL_TEMPLATE)
    settings("--save", "c", "--chat-template", template, "--tools", TOOLS, "--one-tool-call")
    changed = settings("--resume", "--chat-template", template, "--tool-choice", "north", "--parallel-tool-calls")
    assert (changed.tool_choice, changed.parallel_tool_calls, len(changed.tools)) == ("north", True, 2)
    assert not settings("--resume", stdin="/set tools default\nmore").tools
