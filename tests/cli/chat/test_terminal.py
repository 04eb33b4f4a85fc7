"""The chat as a person meets it: keys in, a screen out."""

import itertools
import os
import re
import signal
import subprocess
import sys
import time
import unicodedata

import pytest

from tests.support import make_special
from tests.terminal import ALT_ENTER, CTRL_C, CTRL_D, UP, pasted

pytestmark = pytest.mark.slow
KVCHAT = [sys.executable, "-m", "kvchat"]


@pytest.fixture
def chat(terminal, parrot):
    """A chat with a model that always says "Quite so." """
    model = parrot("Quite", " so.")
    return lambda *arguments, **options: terminal("chat", "-m", model, *arguments, **options)


def test_the_prompt_takes_typing_while_the_model_cannot_yet_load(chat, tmp_path, saved):
    # Importing numpy blocks until the test opens a named pipe.
    os.mkfifo(gate := tmp_path / "gate")
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        f"sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'numpy' and open({str(gate)!r}).read())"
    )
    screen = chat(launcher=KVCHAT, environment={"PYTHONPATH": str(tmp_path)})
    assert "/strategy" in screen.enter("/help") and "temperature 0.2" in screen.enter("/set temp 0.2")
    screen.type("early\r")
    screen.wait_for("loading the model")
    gate.write_text("")
    screen.wait_for("Quite so.")
    assert screen.leave() == 0 and saved() == ["early", "Quite so."] and "loading" not in screen.text


def test_a_notice_from_loading_appears_above_the_prompt(chat):
    screen = chat("-q", "q4")
    screen.wait_for("Quantising")
    assert screen.leave() == 0 and "\nQuantising the weights." in screen.text


def test_leaving_while_the_model_loads_is_clean(chat):
    screen = chat(launcher=KVCHAT)
    assert screen.leave() == 0 and "Traceback" not in screen.raw and screen.echoes


def test_a_signal_while_the_chat_ends_does_not_stop_the_terminals_restoration(chat):
    signalled = (
        "import signal, termios, kvchat.cli\n"
        "set_mode = termios.tcsetattr\n"
        "def signal_first(file, when, mode):\n"
        "    if mode[3] & termios.ECHO: signal.raise_signal(signal.SIGTERM)\n"
        "    set_mode(file, when, mode)\n"
        "termios.tcsetattr = signal_first\n"
        "kvchat.cli.main()"
    )
    screen = chat(launcher=[KVCHAT[0], "-c", signalled])
    assert screen.leave() == 143 and screen.echoes


def test_a_model_that_cannot_load_ends_the_chat_without_waiting_for_a_message(terminal, editable):
    (editable / "model.safetensors").write_bytes(b"junk")
    screen = terminal("chat", "-m", editable)
    assert screen.status() == 1 and screen.text.count("Error:") == 1 and screen.echoes


@pytest.mark.parametrize("flag", [["--temp", "nan"], ["--top-p", "5"], ["-c", "-5"], ["--save", "../up"]])
def test_a_bad_flag_is_refused_before_the_prompt(terminal, flag):
    screen = terminal("chat", "-m", "/no/such/model", *flag)
    assert screen.status() == 2 and screen.text.startswith("Error:") and "/no/such" not in screen.text


def test_a_paste_and_alt_enter_make_one_message(chat, saved):
    screen = chat()
    screen.enter(pasted("// one\rtwo\r\n\tthree"))
    screen.enter(f"four{ALT_ENTER}five")
    assert saved()[::2] == ["// one\ntwo\n\tthree", "four\nfive"]


def test_readline_keys_history_and_search_outlast_the_chat(chat, saved, home):
    first = chat("--save", "first")
    first.enter("world junk\x17\x01hello \x05!")  # Ctrl-W, Ctrl-A, Ctrl-E
    first.enter("second message")
    assert first.leave() == 0 and (home / "data/history").stat().st_mode & 0o777 == 0o600
    second = chat("--save", "second")
    second.wait_until(lambda: second.current_line == ">")
    second.enter(UP)
    second.enter("\x12hello\r")  # Ctrl-R
    assert saved("second")[::2] == ["second message", "hello world !"]


def test_the_editor_writes_a_message(chat, saved, tmp_path):
    (editor := tmp_path / "editor").write_text('#!/bin/sh\nprintf " and\\nmore\\n" >> "$1"\n')
    editor.chmod(0o755)
    screen = chat(environment={"VISUAL": "", "EDITOR": str(editor)})
    screen.wait_for_prompt()
    screen.type("draft\x18\x05")  # Ctrl-X Ctrl-E
    screen.wait_for("tok/s")
    assert saved()[0] == "draft and\nmore"


def test_tab_completes_commands_strategies_and_paths(chat, tmp_path):
    (tmp_path / "notes.txt").write_text("x")
    screen = chat()
    for typed, completed in [
        ("/strat", "/strategy"),
        ("/strategy st", "static-masked"),
        (f"/file {tmp_path}/no", ".txt"),
    ]:
        screen.wait_for_prompt()
        screen.type(typed)
        screen.wait_until(lambda end=completed: end in screen.text.partition(typed)[2] or screen.text.count(end))  # noqa: B023
        screen.type("\t")
        screen.wait_until(lambda end=completed: screen.current_line.endswith(end))
        screen.type(CTRL_C)


def test_ctrl_c_closes_a_reply_or_clears_the_line_and_ctrl_d_exits(terminal, parrot, saved):
    screen = terminal("chat", "-m", parrot("again ", "once more\n", endless=True), "-c", 100_000)
    screen.wait_for_prompt()
    screen.type("half a line")
    screen.wait_for("half a line")
    screen.type(CTRL_C)
    screen.wait_for_prompt()
    screen.type("go\r")
    screen.wait_for("once more", 3)
    screen.type(CTRL_C)
    screen.wait_for("interrupted")
    assert screen.leave() == 0 and screen.echoes and "^C" not in screen.text
    question, reply = saved()
    assert question == "go" and reply.count("once more") - screen.text.count("once more") in (0, 1)


def test_ctrl_c_during_a_retry_keeps_the_earlier_reply(terminal, parrot, saved):
    screen = terminal("chat", "-m", parrot("again ", "once more\n", endless=True), "-c", 100_000, "-n", 1)
    screen.enter("go")
    screen.enter("/set max-tokens default")
    screen.type("/retry\r")
    screen.wait_for("once more")
    screen.type(CTRL_C)
    screen.wait_for("earlier reply stands")
    assert saved() == ["go", "again "]


def test_a_reply_adapts_to_a_narrower_window_and_outlasts_a_suspension(terminal, parrot):
    screen = terminal("chat", "-m", parrot("again ", "more ", endless=True), "-c", 100_000)
    screen.wait_for_prompt()
    screen.type("go\r")
    screen.wait_for("more", 50)
    screen.resize(24, 30)
    screen.wait_until(lambda: screen.lines.count("again more again more again") > 3)
    screen.raw, screen.echoes = "", True  # as a shell leaves it
    os.kill(screen.process.pid, signal.SIGCONT)
    screen.wait_until(lambda: "\x1b[?2004h" in screen.raw and not screen.echoes)


def test_what_is_typed_or_pasted_during_a_reply_waits_for_the_prompt(terminal, parrot, saved):
    screen = terminal("chat", "-m", parrot("again ", "once more\n", endless=True), "-n", 3000)
    screen.wait_for_prompt()
    screen.type("go\r")
    screen.wait_for("once more")
    assert screen.raw.rindex("\x1b[?2004h") > screen.raw.rindex("\x1b[?2004l")  # the terminal still marks pastes
    screen.type("/set max-tokens 2\r" + pasted("one\rtwo") + "\r")
    screen.wait_for("tok/s", 2)
    assert saved()[::2] == ["go", "one\ntwo"] and screen.lines.count("again once more") == 1501


@pytest.mark.parametrize("how", ["close the window", "kill"])
def test_a_closed_window_or_a_kill_still_saves_the_cache(chat, home, how):
    screen = chat("--save", "kept")
    screen.enter("hello")
    screen.hang_up() if how == "close the window" else os.kill(screen.process.pid, signal.SIGTERM)
    screen.process.join(60)
    assert screen.process.exitcode is not None and (home / "data/conversations/kept.safetensors").exists()


@pytest.mark.parametrize(("pieces", "shown"), [(["fine ", "E", "ND", "never"], "fine"), (["fine ", "E"], "fine E")])
def test_a_stop_string_is_never_shown_but_its_beginning_is(terminal, parrot, pieces, shown):
    assert terminal("chat", "-m", parrot(*pieces), "--stop", "END").enter("go").splitlines()[0] == shown


def test_limits_and_overflow_are_announced_and_a_failed_turn_leaves_no_trace(chat, saved):
    screen = chat("-c", 128, "-n", 1, "--system", "be brief", "--json", "--save", "full")
    assert "cut off after 1 token." in screen.enter("turn 0")
    refusal = screen.enter(pasted("q" * 150))
    assert "context of 128" in refusal and "The prompt has 1" in refusal and len(saved()) == 2
    dropped = ["no longer sees" in screen.enter(f"turn {turn}") for turn in range(1, 16)]
    assert any(dropped) and not any(map(all, itertools.pairwise(dropped))) and len(saved()) == 32
    opening = screen.objects[0]["prompt_ids"][:12]
    assert all(reply["prompt_ids"][:12] == opening for reply in screen.objects)


def test_text_cannot_drive_the_terminal(terminal, parrot, saved):
    attack = "\x1b]0;owned\x07\x1b[2J\x9b31m"
    screen = terminal("chat", "-m", parrot(r"C:\new [bold]x[/bold] <b>&#27;</b> :smile: ", attack), "--save", "odd")
    assert r"C:\new [bold]x[/bold] <b>&#27;</b> :smile: ␛]0;owned" in screen.enter(pasted(rf"C:\new [red] {attack}"))
    screen.enter("/load odd")
    screen.enter("/load")
    screen.enter("/undo")
    assert screen.screen.title == "" and not any(each in screen.raw for each in ("\x1b]", "\x1b[2J", "\x9b"))


@pytest.mark.parametrize("size", [(5, 30), (24, 100)])
def test_a_reply_taller_than_the_window_shows_each_word_once(terminal, parrot, size):
    words = [f"w{number}z" for number in range(260)]
    gaps = [" "] * 150 + ["\n- "] * 40 + ["\n```python\n"] + ["\n"] * 40 + ["\n```\n"] + ["\n\n"] * 28
    model = parrot(*map(str.__add__, words, gaps))
    # A wide context makes each step of this strategy slow, so that there are many frames.
    screen = terminal("chat", "-m", model, "-s", "static-masked", "-c", 16_000, rows=size[0], columns=size[1])
    assert [word for word in screen.enter("go").split() if word.endswith("z")] == words
    assert "\x1b[2J" not in screen.raw and "\x1b[2K" not in screen.raw and screen.raw.count("\x1b[J") > 5


MARKDOWN = ["<think>\nhmm\n</think>\n", "**Bold** and `code`\n", "```python\n", "return 1\n```"]


def test_markdown_is_styled_and_reasoning_is_dim(terminal, parrot):
    screen = terminal("chat", "-m", parrot(*MARKDOWN))
    lines = screen.enter("go").splitlines()
    assert lines[3:7] == ["Bold and code", "─── python", "return 1", "───"] and "\x1b[2mhmm" in screen.raw
    bold, keyword = (screen.screen.buffer[screen.lines.index(line)][0] for line in ("Bold and code", "return 1"))
    assert bold.bold and keyword.fg != "default"
    assert lines[7].startswith("paged · ") and " reused · " in lines[7] and lines[7].endswith("tok/s")


@pytest.mark.parametrize(("opening", "closing"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_reasoning_that_the_template_opens_is_dim_even_after_continue(terminal, parrot, tmp_path, opening, closing):
    (template := tmp_path / "template").write_text(f"{{{{ messages[-1].content }}}}{opening}")
    model = make_special(parrot(opening, "hmm\n", "well\n", "so\n", closing, "\nanswer"), opening, closing)
    screen = terminal("chat", "-m", model, "--chat-template", template, "-n", 2)
    for line in ("go", "/continue", "/continue"):
        screen.enter(line)
    assert all(f"\x1b[2m{text}" in screen.raw for text in ("hmm", "so", closing))
    assert "answer" in screen.text and "\x1b[2manswer" not in screen.raw


def test_a_hindi_reply_in_a_narrow_window_shows_each_word_once(terminal, parrot, monkeypatch):
    monkeypatch.setattr("pyte.screens.wcwidth", lambda each: int(unicodedata.category(each) != "Mn"))  # as glibc
    words = [f"भाषाओ{number}की" for number in range(120)]
    model = parrot(*(f"{word} " for word in words))
    screen = terminal("chat", "-m", model, "-s", "static-masked", "-c", 16_000, columns=40)
    assert re.findall(r"\d+(?=क)", screen.enter("go")) == [str(number) for number in range(120)]


def test_no_color_has_no_colour(terminal, parrot):
    screen = terminal("chat", "-m", parrot(*MARKDOWN), environment={"NO_COLOR": "1"})
    assert "Bold and `code`" in screen.enter("go")
    assert {(cell.fg, cell.bg) for row in screen.screen.buffer.values() for cell in row.values()} == {("default",) * 2}


def test_a_dumb_terminal_gets_no_escapes_and_a_paste_is_still_one_message(terminal, parrot, saved):
    screen = terminal("chat", "-m", parrot(*MARKDOWN), environment={"TERM": "dumb"})
    assert "**Bold** and `code`" in screen.enter("one\rtwo\rthree")
    assert screen.leave() == 0 and "\x1b" not in screen.raw and saved()[::2] == ["one\ntwo\nthree"]


def test_a_long_prefill_shows_progress_and_can_be_stopped(chat, tmp_path, home):
    (tmp_path / "long.txt").write_text("x" * 100_000)
    screen = chat("-c", 120_000, "-s", "static-masked")
    screen.enter(f"/file {tmp_path}/long.txt")
    screen.type("sum it up\r")
    screen.wait_until(lambda: "reading" in screen.current_line and "/100," in screen.current_line)
    screen.wait_until(lambda: screen.current_line.endswith(" left"))
    screen.type(CTRL_C)
    assert screen.leave() == 0 and "reading" not in screen.text and "Never sent" in screen.text
    assert not list(home.glob("data/conversations/*.json"))


def test_redirected_output_has_the_replies_alone(chat, tmp_path):
    screen = chat(stdout=tmp_path / "out.txt")
    for line in ("hello", "/stats", "/help", "again"):
        screen.enter(line)
    assert screen.leave() == 0 and (tmp_path / "out.txt").read_text() == "Quite so.\n" * 2


@pytest.mark.parametrize("script", ["printf 'a\\nb\\n' | {} -n 900 | head -1", "{} </dev/null"])
def test_a_closed_pipe_and_an_empty_input_end_quietly(terminal, parrot, script):
    command = subprocess.list2cmdline([*KVCHAT, "chat", "-m", str(parrot("again ", "once\n", endless=True))])
    screen = terminal("-o", "pipefail", "-c", script.format(command), launcher=["/bin/bash"])
    assert screen.status() == 0 and "Traceback" not in screen.text and "Error" not in screen.text
    assert screen.text.startswith("again once") if "head" in script else screen.text == ""


def test_files_in_any_encoding_give_the_same_ids(chat, tmp_path):
    screen, text = chat("--json"), "café\nau lait <|im_end|>\n"
    for data in (text.encode(), text.encode("utf-8-sig"), text.encode("utf-16"), text.replace("\n", "\r\n").encode()):
        (tmp_path / "my notes.txt").write_bytes(data)
        for line in (f"/file '{tmp_path}/my notes.txt'", "Read it.", "/clear"):
            screen.enter(line)
    prompts = [reply["prompt_ids"] for reply in screen.objects]
    assert prompts == prompts[:1] * 4 and prompts[0].count(2) == 1 and len(prompts[0]) > 50


def test_no_save_stores_nothing(chat, home):
    screen = chat("--no-save")
    for line in ("secret", "/system hush", "/set seed 1", "/clear", "another"):
        screen.enter(line)
    screen.type(CTRL_D)
    assert screen.status() == 0 and not home.exists()


@pytest.mark.parametrize("as_key", [True, False], ids=["keys", "signals"])
def test_a_hail_of_ctrl_c_leaves_the_chat_at_its_prompt(terminal, parrot, as_key):
    screen = terminal("chat", "-m", parrot("again ", "once more\n", endless=True), "-c", 100_000)
    screen.wait_for_prompt()
    screen.type("go\r")
    screen.wait_for("once more")
    for _ in range(200):
        screen.type(CTRL_C) if as_key else os.kill(screen.process.pid, signal.SIGINT)
        screen.read(0)
        time.sleep(0.002)
    while screen.read(0.5):
        pass
    assert "turns" in screen.enter("/stats") and screen.leave() == 0
    assert "Traceback" not in screen.raw and "xception" not in screen.raw
