"""/model, /history, /edit, /copy, /file with patterns, and looking through saved conversations."""

import base64
import gc
import re
import sys

import pytest

import kvchat
from kvchat.core.attachments import quoted
from tests.support import edit_json, write_parrot
from tests.terminal import CTRL_C

GREEDY = ["-n", 3, "--temperature", 0, "--kv-dtype", "f32"]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def editor(tmp_path, monkeypatch):
    """Makes a shell script the editor. The message's file is its $1."""
    monkeypatch.setenv("VISUAL", f"'{tmp_path / 'my editor'}'")
    return lambda body: script(tmp_path / "my editor", body)


def test_another_model_takes_over_the_conversation(cli, hub_cache, tmp_path, saved, monkeypatch):
    other = write_parrot(tmp_path / "other", ["Polly ", "here"])
    hub_cache("acme/parrot", other)
    typed = "hi\n/strategy static-masked\n/model\n/model parr\n/model acme/parrot\n/continue\nagain"
    outcome = cli("chat", *GREEDY, "--json", "--system", "be brief", stdin=typed)
    assert outcome.status == 0 and "Also downloaded" in outcome.err and "Already using acme/parrot" in outcome.err
    *earlier, reply = saved()
    messages = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), earlier)]
    last = outcome.objects[-1]
    assert last["prompt_ids"] == kvchat.load(other).encode(messages, system="be brief")
    assert (reply, last["strategy"]) == ("Polly here", "static-masked")
    monkeypatch.delenv("KVCHAT_MODEL")
    assert cli("chat", "--resume", stdin="more").out == "Polly here\n"


def test_a_switch_frees_the_old_model_and_is_remembered_at_once(cli, parrot, monkeypatch):
    from kvchat.cli.chat import reports

    def engines():
        return sum(type(each) is kvchat.Engine for each in gc.get_objects())

    counts = []
    monkeypatch.setattr(reports, "statistics", lambda session: counts.append(engines()))
    gc.collect()
    cli("chat", *GREEDY, stdin=f"hi\n/stats\n/model {parrot('Polly')}\n/stats")
    assert counts[0] == counts[1]
    monkeypatch.delenv("KVCHAT_MODEL")
    assert cli("chat", "--resume", stdin="more").out == "Polly\n"


def test_the_old_model_stays_if_the_new_one_fails(cli, hub_cache, editable, tmp_path):
    edit_json(editable / "tokenizer_config.json", remove=["chat_template"])
    (hub_cache("acme/cut") / "model.safetensors").write_bytes(b"\0" * 9)
    outcome = cli(
        "chat",
        *GREEDY,
        "--json",
        stdin=f"hi\n/model nothing\n/model cut\n/model ~no-such-user\n/model {editable}\nagain",
    )
    assert outcome.status == 2 and outcome.err.count("Still using") == 4
    plain = cli("chat", *GREEDY, "--json", stdin="hi\nagain").objects[1]
    assert all(outcome.objects[1][field] == plain[field] for field in ("token_ids", "cached_tokens"))


def test_history_shows_all_turns_or_the_last(cli, parrot):
    def shown(command):
        return cli("chat", "-m", model, "--system", "be brief", "--no-save", stdin=f"one\ntwo\n{command}")

    model = parrot("[b]sure\x1b[2J")
    whole = shown("/history")
    assert re.search(r"be brief.*Turn 1\n> one\n\[b]sure␛\[2J.*Turn 2\n> two", whole.err, re.S)
    assert "one" not in whole.out and "> one" not in shown("/history 1").err and "> one" in shown("/history 9").err
    assert all("number of turns" in shown(f"/history {bad}").err for bad in ("0", "-1", "x", "²", "9" * 5000))


def test_an_edited_message_takes_the_last_one_s_place(cli, editor, saved):
    editor('sed s/cat/dog/ "$1" > "$1.new"; mv "$1.new" "$1"; echo noise; cat')
    outcome = cli("chat", *GREEDY, "--json", "--save", "a", stdin="hi\na cat\n/edit\nbye")
    direct = cli("chat", *GREEDY, "--json", "--save", "b", stdin="hi\na dog\nbye")
    assert outcome.status == 0 and saved("a") == saved("b")
    assert outcome.objects[2]["prompt_ids"] == direct.objects[1]["prompt_ids"] and outcome.objects[2]["cached_tokens"]


@pytest.mark.parametrize(
    ("body", "words"),
    [("true", "unchanged"), (': > "$1"', "empty"), ('echo x > "$1"; exit 3', "status 3"), ('rm "$1"', "Cannot read")],
)
def test_an_edit_that_is_given_up_changes_nothing(cli, editor, saved, body, words):
    editor(body)
    outcome = cli("chat", *GREEDY, "--json", stdin="hi\n/edit")
    assert words in outcome.err and saved() == ["hi", outcome.objects[0]["text"]]


def test_an_edit_that_is_refused_is_not_lost(cli, editor, saved):
    editor('if grep -q long "$1"; then echo short > "$1"; else yes long | head -500 > "$1"; fi')
    outcome = cli("chat", *GREEDY, "-c", 64, stdin="hi\n/edit\n/edit")
    assert "/edit brings your changes back" in outcome.err and saved()[0] == "short"


def test_commands_that_lack_what_they_need_say_so(cli, monkeypatch):
    monkeypatch.setenv("VISUAL", "no-such-editor")
    monkeypatch.setenv("SSH_CONNECTION", "1")
    errors = cli("chat", *GREEDY, stdin="/edit\n/copy\n/history\nhi\n/edit\n/copy").err
    expected = ("no turn to edit", "no turn to copy", "no turn yet", "Cannot run the editor", "no clipboard")
    assert all(words in errors for words in expected)


def test_a_pattern_attaches_its_text_files_in_order(cli, tmp_path, monkeypatch, saved):
    files = {"b.txt": "bee", "a.txt": "ay", "deep/c.txt": "sea", "empty.txt": "", "data.txt": "\0", ".own.txt": "no"}
    for name, text in (files | {"[a].md": "brackets", "a.md": "not this"}).items():
        (path := tmp_path / "notes" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text(text)
    (tmp_path / "notes/folder.txt").mkdir()
    (tmp_path / "notes/deep/up").symlink_to("..")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "notes")

    outcome = cli("chat", *GREEDY, stdin="/file **/*.txt\nhi\n/file ~/notes/?.txt\n/file [a].md\nho")
    assert outcome.status == 0 and outcome.err.count("Left out") == 2
    assert saved()[0] == "\n\n".join([*(quoted(name, files[name]) for name in ("a.txt", "b.txt", "deep/c.txt")), "hi"])
    assert re.findall(r"(.*):\n```", saved()[2]) == ["~/notes/a.txt", "~/notes/b.txt", "[a].md"]

    refused = cli("chat", *GREEDY, "-c", 50, "--save", "z", stdin="/file *.rs\n/file **/*.txt\nhi")
    assert "No text file matches" in refused.err and "(3 files) is not attached" in refused.err
    assert saved("z")[0] == "hi"


def test_saved_conversations_are_searched_and_shown(cli, parrot, home):
    model = parrot("Try \x1b[2JLisbon")
    cli("chat", "-m", model, "--save", "trip", "--system", "Be an agent", stdin="A Cafe\u0301 in the Straße?")
    cli("chat", "-m", model, "--save", "other", stdin="hello")
    (home / "data/conversations/broken.json").write_text("{")

    def found(text):
        outcome = cli("conversations", "--search", text)
        assert outcome.status == 0 and "broken.json is damaged" in outcome.err
        return sorted(outcome.out.splitlines())

    assert found("CAFÉ in") == found("strasse?") == found("AGENT") == ["trip"]
    assert found("lisbon") == ["other", "trip"] and found("content") == found(".*") == []
    assert cli("conversations", "--show", "other").out == "## User\n\nhello\n\n## Assistant\n\nTry ␛[2JLisbon\n"
    cli("conversations", "--show", "trap").assert_refused(2, "Did you mean trip")
    cli("conversations", "--search", " ").assert_refused(2, "empty")
    cli("conversations", "--search", "a", "--delete", "trip").assert_refused(2, "together")


@pytest.mark.slow
def test_a_search_on_a_terminal_shows_the_date_and_the_words(cli, terminal):
    cli("chat", "--save", "art", "-n", 1, stdin=f"{'Straße ' * 40}in a gilded Frame of oak {'and so on ' * 40}")
    screen = terminal("conversations", "--search", "frame", columns=70)
    assert screen.status() == 0
    assert re.fullmatch(r"art  \d{4}-\d\d-\d\d \d\d:\d\d  ….*gilded Frame of oak.*…", screen.text)


@pytest.mark.slow
def test_resuming_shows_the_last_reply_as_it_was_shown(terminal, parrot):
    model = parrot("<think>Hm</think>", "**So:**\n```python\ndef f(x):\n    if x:\n", "        return 1\n```")
    flags = ["-m", model, "--hide-reasoning"]
    first = terminal("chat", *flags)
    *reply, _ = first.enter("Code?").rstrip().splitlines()
    assert first.leave() == 0 and "        return 1" in "\n".join(reply)
    second = terminal("chat", "--resume", *flags)
    second.wait_for_prompt()
    assert "\n".join(["> Code?", *reply]) in second.text


@pytest.mark.slow
def test_the_commands_on_a_terminal(terminal, parrot, editor, tmp_path, saved):
    editor('printf "new text: "; read text; echo "$text" > "$1"')  # it needs a terminal in the usual mode
    (tmp_path / "a.txt").write_text("ay")
    screen = terminal("chat", *GREEDY, environment={"SSH_CONNECTION": "1"})
    screen.enter("hi")
    assert "Now " in screen.enter(f"/model {parrot('P→lly', chr(27))}")

    screen.type("/edit\r")
    screen.wait_for("new text:")
    screen.type(CTRL_C)
    screen.wait_for("stays as it was")
    screen.wait_for_prompt()
    screen.type("/edit\r")
    screen.wait_for("new text:", count=2)
    screen.type("hello\r")
    screen.wait_for("P→lly")
    assert "new text: hello" in screen.text and "> hello" in screen.enter("/history")
    assert "a.txt goes with" in screen.enter(f"/file {tmp_path}/*.txt")
    screen.enter("/copy")
    (payload,) = re.findall("\x1b]52;c;(.*?)\x07", screen.raw)
    assert base64.b64decode(payload).decode() == "P→lly␛"
    assert screen.leave() == 0 and screen.echoes and saved() == ["hello", "P→lly\x1b"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the real clipboard would be used")
def test_copy_uses_the_desktop_s_clipboard(terminal, parrot, tmp_path):
    script(tmp_path / "xclip", f"/bin/cat > '{tmp_path}/clipboard'")
    desktop = {"PATH": str(tmp_path), "DISPLAY": ":0", "WAYLAND_DISPLAY": "", "SSH_CONNECTION": ""}
    screen = terminal("chat", "-m", parrot("**bold** →"), environment=desktop)
    screen.enter("hi")
    assert "Copied" in screen.enter("/copy")
    assert (tmp_path / "clipboard").read_text() == "**bold** →"
