"""What is taken back or deleted is nowhere under KVCHAT_HOME."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
import tokenizers
from prompt_toolkit.history import FileHistory

import kvchat
from kvchat.cli import input_history
from tests.support import slow

SECRET = "zq4821"
SHORT = ["-n", 3, "--ignore-eos", "--seed", 1, "--json"]
LONG = "the weather in the north is fine. " * 5
RELEASED = Path(__file__).parents[2] / "promises/released/567f409"


def places_with(word, home, model):
    """The files that have it in their name, as text, or as token ids."""
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    found = set()
    for path in home.rglob("*"):
        texts = [path.name]
        if path.is_file():
            texts.append(path.read_bytes().decode("latin-1"))
        if path.parent.name == "conversations" and path.suffix == ".json":
            texts.append(tokenizer.decode(json.loads(path.read_text())["reply_ids"]))
        if path.parent.name == "conversations" and path.suffix == ".safetensors":
            with safetensors.safe_open(path, "np") as file:
                texts.append(tokenizer.decode(file.get_tensor("tokens").tolist()))
        if any(word in text for text in texts):
            found.add(path.name)
    return found


@pytest.fixture
def chat(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(f"{SECRET}.txt").write_text(SECRET)
    monkeypatch.setenv("VISUAL", "sh -c 'echo other > $0'")
    return lambda *lines, flags=(): cli("chat", *SHORT, *flags, stdin="\n".join(lines))


@pytest.mark.parametrize("strategy", ["paged", slow("snapkv:budget=40")])
@pytest.mark.parametrize(
    ("giving", "taking_back"),
    [
        ([f"My PIN is {SECRET}"], "/undo"),
        ([f"My PIN is {SECRET}"], "/edit"),
        ([f"/file {SECRET}.txt", "Read it"], "/undo"),
        ([f"/file {SECRET}.txt", "Read it"], "/edit"),
        ([f"/system {SECRET}", "Obey"], "/system off"),
    ],
)
def test_text_that_is_taken_back_is_in_no_file(chat, home, tiny, saved, strategy, giving, taking_back):
    chat(LONG, *giving, flags=["--save", "later", "-s", strategy])
    assert places_with(SECRET, home, tiny) == {"later.json", "later.safetensors"}
    assert chat(taking_back, flags=["--resume"]).status == 0
    assert chat(LONG, *giving, taking_back, flags=["--save", "at once", "-s", strategy]).status == 0
    assert not places_with(SECRET, home, tiny) and saved("later")[0] == saved("at once")[0] == LONG


@pytest.mark.parametrize("taking_back", [["/undo"], ["/set choice Fine", "/retry"]])
def test_a_reply_that_is_taken_back_is_in_no_file(chat, home, parrot, taking_back):
    model = parrot(SECRET, endless=True)
    chat("Hi", flags=["-m", model])
    assert len(places_with(SECRET, home, model)) == 2
    assert chat("/set ignore-eos off", *taking_back, flags=["--resume", "-m", model]).status == 0
    assert not places_with(SECRET, home, model)


def test_an_undone_overflow_leaves_no_checksum(chat, home):
    assert "no longer sees" in chat("q" * 60, "q" * 60, "z" * 60, "/undo", flags=["-c", 200, "--save", "a"]).err
    assert kvchat.Transcript.load(home / "data/conversations/a.json").overflows == []


def test_the_turns_before_an_undo_stay_cached(chat):
    first, _ = chat(LONG, SECRET).objects
    chat("/undo", flags=["--resume"])
    assert chat("next", flags=["--resume"]).objects[0]["cached_tokens"] >= len(first["prompt_ids"])


@pytest.mark.parametrize("strategy", ["paged", "streaming:budget=40"])
def test_a_program_saves_no_cache_of_what_it_took_back(tiny, tmp_path, strategy):
    engine = kvchat.load(tiny, strategy=strategy)
    chat = engine.converse(transcript=kvchat.Transcript(settings={"max_tokens": 2}))
    first = chat.send(LONG)
    chat.send(f"{SECRET} {LONG}")
    chat.undo()
    chat.save_cache(tmp_path / "kv")
    ids = chat.load_cache(tmp_path / "kv")
    assert ids[: len(first.prompt_ids)] == first.prompt_ids and SECRET not in engine.decode(ids)


@pytest.mark.slow
def test_a_kill_right_after_an_undo_leaves_nothing(terminal, home, tiny, tmp_path, saved):
    (tmp_path / f"{SECRET}.txt").write_text(SECRET)
    first = terminal("chat", *SHORT)
    for line in ("kept", f"/file {tmp_path}/{SECRET}*", f"//{SECRET} is my PIN"):
        first.enter(line)
    assert first.leave() == 0 and len(places_with(SECRET, home, tiny)) == 3
    second = terminal("chat", "--resume", *SHORT)
    assert "Took back" in second.enter("/undo")
    second.process.kill()
    second.status()
    assert not places_with(SECRET, home, tiny)
    assert input_history.read(input_history.path()) == ["kept"] and saved()[0] == "kept"


@pytest.mark.slow
def test_an_undo_takes_back_a_message_that_got_no_reply(terminal, home, tiny, saved):
    screen = terminal("chat", *SHORT, "-c", 64)
    screen.enter("kept")
    assert "Error" in screen.enter(SECRET * 12)
    assert "Took back, unanswered" in screen.enter("/undo")
    assert screen.leave() == 0 and not places_with(SECRET, home, tiny) and saved()[0] == "kept"


@pytest.mark.slow
def test_a_deleted_conversation_takes_along_all_that_was_typed_in_it(terminal, cli, home, tiny):
    screen = terminal("chat", *SHORT)
    for line in (f"/{SECRET}", f"My PIN is {SECRET}", f"/set stop {SECRET}", f"/save {SECRET}", "/set stop default"):
        screen.enter(line)
    screen.enter("/clear")
    screen.enter("kept")
    assert screen.leave() == 0
    (home / f"data/conversations/.{SECRET}.json~12345678.tmp").mkdir()  # as a killed process leaves it
    assert cli("conversations", "--delete", SECRET, stdin="y\n").status == 0
    assert not places_with(SECRET, home, tiny) and input_history.read(input_history.path()) == ["kept"]


def test_a_released_history_loses_only_the_deleted_conversations_lines(chat, cli):
    chat("Name a river, né?", flags=["--save", "river"])
    shutil.copy(RELEASED / "history", input_history.path())
    input_history.append("+ plus\n\n# hash\r", "other", 1)
    assert input_history.read(input_history.path()) == ["Name a river, né?", "two\nlines", "+ plus\n\n# hash\r"]
    assert cli("conversations", "--delete", "river", stdin="y\n").status == 0
    oracle = FileHistory(input_history.path())
    assert list(oracle.load_history_strings()) == ["+ plus\n\n# hash\r", "two\nlines"]
    assert input_history.path().read_text().startswith("# kvchat input history, format version 1\n")


def test_the_history_keeps_what_was_not_taken_back(chat, cli):
    def typed(name, turn, *lines):
        for line in lines:
            input_history.append(line, name, turn)

    def history():
        return input_history.read(input_history.path())

    chat("/system brief", "yes", "2", flags=["--save", "other"])
    typed("other", 1, "/system brief", "yes", "/history 2")
    chat("/system brief", "go on", "/set seed 2", "yes", "go on", "2", flags=["--save", "a"])
    typed("a", 1, "go on")
    typed("a", 2, "/set seed 2", "/mistyped", "yes")
    typed("", 0, "2", "from an earlier version")
    chat("/undo", "/undo", "/undo", "/system off", flags=["--resume", "a"])
    assert history() == ["/system brief", "yes", "/history 2", "go on", "/set seed 2", "from an earlier version"]
    chat("yes", flags=["--resume", "a"])
    assert cli("conversations", "--delete", "a", "--yes").status == 0
    assert history() == ["/system brief", "yes", "/history 2", "from an earlier version"]


def test_each_undo_takes_back_one_line_that_is_in_no_turn(chat, saved):
    lines = ["/file z*.txt", "a" * 99, "b" * 99, f"/file {SECRET}.txt"]
    for line in lines:
        input_history.append(line, "a", 2)
    chat("kept", *lines, "/undo", "/undo", "/undo", flags=["-c", 90, "--save", "a"])
    assert input_history.read(input_history.path()) == lines[:1] and saved("a")[0] == "kept"
