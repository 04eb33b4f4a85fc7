import json
import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import pairwise

import pytest

from kvchat.cli.inputs import MAX_CHARACTERS, read_text
from kvchat.cli.output import inert
from kvchat.cli.unread_stdin import unread_stdin_reported
from tests.support import exhaustive

PROMPT = "  Café “menu”:\n\n\t2 € \nC:\\new [bold]"
BATCH = '{"id": 1, "prompt": "Café"}\n{"id": 2, "prompt": "“menu”"}'
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]

ENDINGS = ["\n", "\r\n", "\r"]


def prompts(outcome):
    assert outcome.status == 0, outcome.err
    return [each["prompt_ids"] for each in outcome.objects]


@pytest.mark.parametrize("turn", [0, exhaustive(1), exhaustive(2)])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_of_saving_gives_the_clean_result(cli, engine, tmp_path, encoding, turn):
    ending = ENDINGS[(ENCODINGS.index(encoding) + turn) % 3]

    def saved(text):
        (tmp_path / "input").write_bytes(data := text.replace("\n", ending).encode(encoding))
        return data

    run, file = ["complete", "--json", "-n", 1], tmp_path / "input"
    clean, rows = [engine.encode(PROMPT)], [engine.encode("Café"), engine.encode("“menu”")]
    piped = cli(*run, stdin=saved(PROMPT + "\n"))
    assert prompts(piped) == clean and ("Windows-1252" in piped.err) == (encoding == "cp1252")
    saved(PROMPT)
    assert prompts(cli(*run, "--file", file)) == clean
    for batch in (BATCH, "\n" + BATCH.replace("\n", "\n \n") + "\n\n", "Café\n\n“menu”\n"):
        saved(batch)
        assert prompts(cli(*run, "--batch", file)) == rows
    assert prompts(cli("chat", "--json", "-n", 1, stdin=saved("Café\n"))) == rows[:1]


@pytest.mark.parametrize(
    ("data", "word"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "binary"),
        (b"\x1f\x8b\x08\x00" + bytes(40), "binary"),
        (b"%PDF-1.4\n", "PDF"),
        ("日本語のテキスト".encode("shift_jis") + b"\x81", "Save it as UTF-8"),
        ("naïve café ".encode() + b"\xe9", "Save it as UTF-8"),
        ("cut".encode("utf-16")[:-1], "UTF-16"),
        ("Привет".encode("cp1251"), "Save it as UTF-8"),
        ("Привет, как дела? Расскажи о погоде.".encode("cp1251"), "Save it as UTF-8"),
        ("Καλημέρα κόσμε".encode("cp1253"), "Save it as UTF-8"),
        ("请解释为什么天空是蓝色的。".encode("gbk"), "Save it as UTF-8"),
        ("café ".encode() + b"\xff ok", "Save it as UTF-8"),
        ("What is the weather in Bogotá today? It".encode() + b"\x92s warm.", "damaged"),
    ],
)
def test_what_is_not_text_is_refused(cli, data, word):
    cli("complete", stdin=data).assert_refused(2, word)


@pytest.mark.slow
def test_endless_input_is_refused_without_reading_it_all(tiny):
    command = [sys.executable, "-X", "importtime", "-m", "kvchat", "complete", "-m", tiny]
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as source:
        run = subprocess.run(command, stdin=source.stdout, capture_output=True, text=True)
        source.kill()
    assert run.returncode == 2 and f"{MAX_CHARACTERS:,}" in run.stderr and "torch" not in run.stderr


def test_a_hopeless_prompt_is_not_tokenized(cli):
    cli("complete", stdin="word " * 2_000_000).assert_refused(2, "at least", "context of 1024")


@pytest.mark.slow
def test_output_survives_an_ascii_locale(tiny, cli):
    arguments = ["complete", "Café", "-m", str(tiny), "-n", "60", "--seed", "1", "--ignore-eos"]
    environment = os.environ | {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run = subprocess.run([sys.executable, "-m", "kvchat", *arguments], env=environment, capture_output=True, input=b"")
    assert run.stdout.decode() == cli(*arguments).out and not run.stdout.isascii()


def test_no_text_can_drive_the_terminal(cli):
    assert inert("\x1b[2J\x9b\a\r[bold]\tC:\\new\n") == "␛[2J\\u009b␇␍[bold]\tC:\\new\n"
    assert inert("a\u202etxt.exe") == "a\\u202etxt.exe" and inert("שלום\u200f می\u200cروم") == "שלום\u200f می\u200cروم"
    assert "\x1b" not in cli("complete", "hi", "-m", "\x1b[2J/x").err


def test_a_long_chat_drops_its_oldest_turns_and_says_so(cli):
    outcome = cli("chat", "-c", 256, "-n", 4, "--seed", 0, "--json", "--system", "brief", stdin="the weather\n" * 30)
    ids = prompts(outcome)
    drops = [turn for turn in range(1, 30) if len(ids[turn]) < len(ids[turn - 1])]
    assert len(drops) == outcome.err.count("no longer sees") > 1 and all(b - a > 1 for a, b in pairwise(drops))
    assert all(each[:10] == ids[0][:10] for each in ids)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "text",
    [
        "明天北京会下雨吗？请告诉我。",
        "请解释为什么天空是蓝色的。\n用简单的语言。",
        "日本語のテキストです。",
        "Привет",
        "สวัสดีครับ" * 50,
    ],
)
def test_utf_16_without_a_bom_is_read_or_refused_in_any_script(cli, text, encoding):
    for flags in ([], ["--batch", "-"]):
        run = ["complete", "--json", "-n", 1, *flags]
        outcome = cli(*run, stdin=text.encode(encoding))
        if outcome.status:
            assert outcome.status == 2 and "UTF-8" in outcome.err and "prompt_ids" not in outcome.out
        else:
            assert prompts(outcome) == prompts(cli(*run, stdin=text))


def test_a_coloured_log_is_read_as_utf_8(cli, engine):
    log = "\x1b[31merror\x1b[0m é\n" * 20
    assert prompts(cli("complete", "--json", "-n", 1, stdin=log)) == [engine.encode(log[:-1])]


def test_several_files_all_come_each_under_its_path(cli, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"text {name}\n")
    expected = engine.encode("a.txt:\n```\ntext a\n```\n\nb.txt:\n```\ntext b\n```\n\nCompare.")
    assert prompts(cli("complete", "Compare.", "-f", "a.txt", "-f", "b.txt", "--json", "-n", 1)) == [expected]


def test_paths_need_not_be_utf_8(cli, tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny, tmp_path / os.fsdecode(b"caf\xe9"))
    monkeypatch.setenv("KVCHAT_HOME", str(folder / "home"))
    monkeypatch.setenv("KVCHAT_MODEL", str(folder))
    (folder / "notes").write_text("hi")
    files = ["-f", folder / "notes", "-f", folder / "notes", "--prompt-cache", folder / "kv"]
    runs = [["complete", *files], ["chat", "--save", "a"], ["complete", *files], ["chat", "--resume"]]
    for number, run in enumerate(runs):
        outcome = cli(*run, "-q", "q8", "-n", 1, "--json", stdin="hello")
        assert outcome.status == 0 and "Cannot" not in outcome.err, outcome.err
        assert bool(outcome.objects[0]["cached_tokens"]) == (number >= 2)
    assert cli("cache").status == cli("conversations").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("redirection", "status"), [exhaustive("2>&-", 0), ("2>/dev/full", 0), ("<&- 2>&-", 0), (">&-", 1)]
)
def test_a_stream_that_is_closed_or_full(parrot, redirection, status):
    command = f"{sys.executable} -m kvchat complete hi -n 1 -m {parrot('Yes', ' indeed')} {redirection}"
    run = subprocess.run(command, shell=True, capture_output=True, text=True, input="")
    assert (run.returncode, run.stdout) == (status, "" if status else "Yes\n")
    assert not status or "Cannot write the output" in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["typer.core", "torch._C", "reply"])
def test_a_hail_of_ctrl_c_ends_a_command_cleanly(parrot, moment):
    command = [sys.executable, "-X", "importtime", "-m", "kvchat", "complete", "hi", "-c", "100000"]
    command += ["--backend", "torch"] if moment == "torch._C" else []
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*command, "-m", parrot("reply", "\n", endless=True)], text=True, **streams) as process:
        next(line for line in process.stdout if line.strip().endswith(moment))
        while process.poll() is None:
            process.send_signal(signal.SIGINT)
            time.sleep(0.001)
        said = [line for line in process.stdout if not line.startswith(("import time", "reply"))]
    assert process.returncode == 130 and not "".join(said).strip()


def test_the_first_accent_may_come_late_in_a_file(tmp_path):
    (tmp_path / "late").write_bytes((text := "plain words " * 30_000 + "café au lait").encode("cp1252"))
    assert read_text(tmp_path / "late") == text


def test_json_keeps_its_value_when_it_is_made_inert():
    value = "".join(map(chr, range(0x2100)))
    assert json.loads(inert(json.dumps(value, ensure_ascii=False))) == value


@pytest.mark.parametrize("flag", ["-f", "--batch"])
def test_beside_a_file_stdin_is_read_only_if_it_is_named_and_never_dropped_in_silence(cli, engine, tmp_path, flag):
    (tmp_path / "a").write_text("text")
    run = ["complete", "Compare", flag, tmp_path / "a", "--json", "-n", 1]
    unread = cli(*run, stdin="Piped")
    expected = f"{tmp_path}/a:\n```\ntext\n```\n\nCompare" if flag == "-f" else "Compare\n\ntext"
    assert prompts(unread) == [engine.encode(expected)] and unread.err.count("as in -f -") == 1
    named = cli(*run, "-f", "-", stdin="Piped")
    assert "Piped" in engine.decode(prompts(named)[0]) and "stdin" not in named.err + cli(*run).err


def test_text_that_comes_late_on_a_pipe_is_reported_and_left_for_the_next_reader(tmp_path, capfd):
    reading, writing = os.pipe()
    saved = os.dup(0)
    os.dup2(reading, 0)
    try:
        with unread_stdin_reported([tmp_path / "a"]):
            assert capfd.readouterr().err == ""
            os.write(writing, b"late")
        assert "not read" in capfd.readouterr().err and os.read(0, 10) == b"late"
    finally:
        os.dup2(saved, 0)
        for each in (reading, writing, saved):
            os.close(each)


@pytest.mark.slow
@pytest.mark.parametrize("word", ["message", "消息消息"])
def test_on_a_terminal_a_notice_is_wrapped_at_spaces(terminal, cli, word):
    arguments = ["complete", "hi", *[word] * 7]
    screen = terminal(*arguments, columns=30)
    assert screen.status() == 2 and len(screen.text.splitlines()) > 3
    assert screen.text.split() == cli(*arguments).err.split()
