import json
import subprocess
import sys

import pytest

from kvchat.core.attachments import quoted, typed_part
from tests.support import STRATEGIES

SHORT = ["-n", 6, "--ignore-eos", "--seed", 1, "--json"]


@pytest.fixture
def chat(cli):
    return lambda *lines, flags=(): cli("chat", *SHORT, *flags, stdin="\n".join(map(str, lines)))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/claer", "Did you mean /clear?"),
        ("/quit", "Did you mean /exit?"),
        ("/redo", "Did you mean /retry?"),
        ("/temp 0", "Did you mean /set temp?"),
        ("/top_p 1", "Did you mean /set top-p?"),
        *((name, "/help lists them") for name in ("/search", "/delete", "/unload", "/unto")),
        ("/set min-tokens 5", "Choose from"),
        ("/usr/bin/env is missing", "//"),
        ("/", "not a command"),
        ("/undo twice", "takes nothing"),
        ("/file", "/file PATH"),
        ("/file /no/such/file", "/no/such/file"),
        ("/file ~nobody-at-all/x", "Cannot read"),
        ("/set temprature 1", "Did you mean temperature?"),
        ("/set temperature nan", "0 or more"),
        ("/set top-k 1.5", "whole number"),
        ("/set top-p high", "a number"),
        ('/set stop ["a", 1]', "stop string"),
        ("/load ../../etc/passwd", "cannot name"),
        ("/save /tmp/x", "cannot name"),
        *((name, "no turn") for name in ("/retry", "/undo", "/continue", "/compare", "/export")),
    ],
)
def test_a_bad_command_is_explained_and_never_reaches_the_model(chat, home, line, words):
    chat(line).assert_refused(2, words)
    assert not list(home.rglob("*.json"))


def test_system_and_set_do_what_their_flags_do(chat):
    by_flags = chat("hello", flags=["--system", "be brief", "--temp", 2, "--top-k", 5, "--stop", "q\n"]).objects[0]
    lines = ["/system be brief", "/set temp=2", "/set top_k 5", "/set min-p 0.9", "/set min-p default"]
    outcome = chat(*lines, r'/set stop "q\n"', "hello", "/set", "/clear", "hello", "/clear", "/system default", "hello")
    first, second, third = outcome.objects
    assert all(reply[key] == by_flags[key] for reply in (first, second) for key in ("prompt_ids", "token_ids"))
    assert third["prompt_ids"] == chat("hello").objects[0]["prompt_ids"] and "min-p 0.05" in outcome.err


def test_retry_draws_again_and_undo_takes_the_turn_back(chat, saved):
    first, retried, undone, again = chat("hello", "/retry", "wrong", "/undo", "//right", flags=["--temp", 2]).objects
    assert first["prompt_ids"] == retried["prompt_ids"] and first["token_ids"] != retried["token_ids"]
    assert saved() == ["hello", retried["text"], "/right", again["text"]] and undone["text"] not in saved()


def test_retry_draws_anew_in_a_later_run_too(chat):
    replies = (
        chat("hello", "/retry", flags=["--temp", 2]).objects + chat("/retry", flags=["--resume", "--temp", 2]).objects
    )
    assert len({tuple(reply["token_ids"]) for reply in replies}) == 3


def test_a_full_context_suggests_only_what_can_work(chat, parrot):
    assert "/continue" not in chat("hi", flags=["-c", 64, "-n", 99]).err
    model = parrot("again ", "more ", endless=True)
    outcome = chat("hi", "/set max-tokens 999", "more", "/continue", flags=["-c", 200, "-m", model])
    assert outcome.err.count("/continue drops older turns") == 1 and outcome.status == 0


def test_continue_extends_the_same_reply(cli, parrot, saved):
    outcome = cli("chat", "-m", parrot("One", " two", " three", " four"), "-n", 3, stdin="count\n/continue\n/continue")
    assert outcome.out == "One two three\n four\n\n" and saved() == ["count", "One two three four"]
    assert "/continue" in outcome.err and "nothing to add" in outcome.err


def test_a_file_goes_with_one_message_and_a_large_one_cannot_jam_the_chat(chat, tmp_path, saved):
    for name, text in (("a.md", "```\ncode\n```"), ("big", "q" * 2000), ("half", "q" * 600), ("binary", "%PDF-1.4")):
        (tmp_path / name).write_text(text)
    attach = {name: f"/file {tmp_path}/{name}" for name in ("a.md", "big", "half", "binary")}
    outcome = chat(attach["big"], attach["binary"], attach["a.md"], "one", "two", attach["half"], "q" * 600, "three")
    assert saved()[::2] == [f"{tmp_path}/a.md:\n````\n```\ncode\n```\n````\n\none", "two", "three"]
    assert all(words in outcome.err for words in ("big is not attached", "is a PDF", "No longer attached"))


def test_export_writes_markdown_or_messages_and_overwrites_nothing(cli, parrot, tmp_path):
    lines = ["/system hush", "café?", *(f"/export {tmp_path}/{name}" for name in ("a.json", "a.md", "a.md"))]
    outcome = cli("chat", "-m", parrot("Yes\x1b[0m"), stdin="\n".join(lines))
    assert json.loads((tmp_path / "a.json").read_text()) == [
        {"role": "system", "content": "hush"},
        {"role": "user", "content": "café?"},
        {"role": "assistant", "content": "Yes\x1b[0m"},
    ]
    assert (tmp_path / "a.md").read_text() == "## System\n\nhush\n\n## User\n\ncafé?\n\n## Assistant\n\nYes␛[0m\n"
    assert outcome.status == 2 and "exists" in outcome.err


def test_reports_go_to_stderr_and_leave_the_conversation_as_it_was(chat):
    outcome = chat("/cache", "/stats", "one", "two", "/stats", "/cache", "/compare", "/strategy", "/help", "three")
    plain = chat("one", "two", "three").objects
    assert outcome.status == 0 and [reply["token_ids"] for reply in outcome.objects] == [r["token_ids"] for r in plain]
    assert outcome.objects[2]["cached_tokens"] == plain[2]["cached_tokens"]
    assert outcome.err.count("agrees") == len(STRATEGIES) and "table 0" in outcome.err and "last reply" in outcome.err


def test_compare_works_straight_after_resuming_under_another_mask(chat):
    chat("one", "two")
    outcome = chat("/compare", flags=["--resume", "-s", "block-mask-sliced:window=4"])
    assert (outcome.status, outcome.err.count("agrees"), outcome.err.count("approximate")) == (0, 3, 1)


@pytest.mark.slow
def test_the_shell_completes_commands_flags_and_saved_names(chat, monkeypatch):
    chat("hello", flags=["--save", "trip"])
    monkeypatch.setenv("_KVCHAT_COMPLETE", "complete_bash")
    for words, expected in (("kvchat conv", "conversations"), ("kvchat chat --resume t", "trip")):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert subprocess.run([sys.executable, "-m", "kvchat"], capture_output=True, text=True).stdout.split() == [
            expected
        ]


def test_version_and_help(cli):
    assert cli("--version").out.startswith("kvchat 0.") and "kvchat chat --resume trip" in cli("chat", "--help").out


def test_a_file_stays_in_view_while_it_fits_and_is_named_when_it_leaves(cli, parrot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report.txt").write_text("q" * 800)
    lines = ["/file report.txt", "one", "two", "z" * 150]
    outcome = cli("chat", "-m", parrot("Yes"), "-c", 1024, "--json", stdin="\n".join(lines))
    first, second, third = (len(reply["prompt_ids"]) for reply in outcome.objects)
    assert 800 < first < second and third < 300
    assert outcome.err.count("no longer sees") == 1 and "nor report.txt" in outcome.err


def test_files_are_labelled_by_their_paths_and_an_undo_says_that_they_went(chat, tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "plan.md").write_text(name)
    chat("/file a/plan.md", "/file b/plan.md", "Which?")
    assert saved()[0] == "a/plan.md:\n```\na\n```\n\nb/plan.md:\n```\nb\n```\n\nWhich?"
    said = chat("/undo", flags=["--resume"]).err
    assert "Took back: Which?" in said and "No longer attached: a/plan.md, b/plan.md" in said


def test_an_undo_takes_back_the_last_file_before_any_turn(chat, cli, tmp_path, monkeypatch, saved):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).write_text(f"Text {name}")
    assert "No longer attached: b." in chat("/file a", "Hi", "/file a", "/file b", "/undo", "So?").err
    assert saved()[::2] == [f"{quoted('a', 'Text a')}\n\n{typed}" for typed in ("Hi", "So?")]
    assert cli("conversations").out.endswith("2 turns  Hi\n")


def test_an_undo_after_an_overflow_brings_turns_back_even_in_a_later_run(chat):
    before = chat(*["q" * 60] * 3, "short", flags=["-c", 320, "--no-save"])
    assert "no longer sees" in chat(*["q" * 60] * 3, "z" * 100, flags=["-c", 320]).err
    chat("/undo", flags=["--resume"])
    after = chat("short", flags=["--resume"])
    assert after.objects[0]["prompt_ids"] == before.objects[-1]["prompt_ids"] and "no longer sees" not in before.err


def test_the_typed_part_of_a_message_may_have_fences_of_its_own():
    typed = "Why\n```\ncode\n```\n\nthis?"
    assert typed_part("\n\n".join([quoted("a.md", "```\n\nx"), quoted("b", "y"), typed])) == typed


@pytest.mark.parametrize("typed", ["/claer", "/lead", "/exist", "/retro"])
def test_no_guess_would_lose_a_chat_that_is_not_saved(chat, typed):
    assert "/help lists them" in chat("hello", typed, flags=["--no-save"]).err
