"""--output. A run is "killed" by an exception at one of its writes, which leaves the files as a kill would."""

import csv
import json
import random
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest

from kvchat.cli.output_file import OutputFile

FLAGS = ("--temp", 0, "--kv-dtype", "f32", "--max-batch", 3)


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(cli):
    def invoke(*more, batch="in.jsonl", output="out.jsonl"):
        return cli("complete", "--batch", batch, "--output", output, *FLAGS, *more)

    return invoke


@pytest.fixture
def asked(monkeypatch):
    """The numbers of the rows whose answers have reached the disk."""
    rows = []
    add = OutputFile.add
    monkeypatch.setattr(OutputFile, "add", lambda self, row, *rest: (rows.append(row), add(self, row, *rest)))
    return rows


def write_rows(lengths):
    rows = [{"id": at, "prompt": f"row {at}", "options": {"max_tokens": each}} for at, each in enumerate(lengths)]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def essence(lines):
    return [(each.get("id"), each.get("sample"), each.get("token_ids")) for each in map(json.loads, lines.splitlines())]


def table(path="out.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(4))
def test_each_row_is_answered_once_and_in_order_wherever_a_run_dies(cli, run, asked, monkeypatch, seed):
    chance = random.Random(seed)
    write_rows(chance.choice([1, 2, 30]) for _ in range(12))
    samples = ("--samples", 1 + seed % 2)
    append = OutputFile._append

    def dying(self, entry, text):
        if chance.random() < 0.3:
            append(self, entry, text[: chance.randrange(len(text) + 1)])
            raise Killed
        append(self, entry, text)

    monkeypatch.setattr(OutputFile, "_append", dying)
    outcome = None
    while outcome is None:
        with suppress(Killed):
            outcome = run(*samples)
    assert (outcome.status, outcome.out) == (0, "") and sorted(asked) == list(range(12))
    assert essence(Path("out.jsonl").read_text()) == essence(
        cli("complete", "--batch", "in.jsonl", *FLAGS, *samples).out
    )
    assert not any(b"token_ids" in path.read_bytes() for path in Path(".out.jsonl.kvchat").rglob("*"))


def test_a_finished_answer_does_not_wait_in_memory_for_an_earlier_one(run, asked):
    write_rows([60, 1, 1, 1])
    run("--ignore-eos")
    assert asked == [1, 2, 3, 0]


def test_only_what_is_missing_is_answered(run, asked, monkeypatch):
    write_rows([2, 0, 2, 0])
    assert run().status == run().status == 2
    write_rows([2, 2, 2, 2, 2])
    assert run().status == 0 and sorted(asked) == [0, 1, 1, 1, 2, 3, 3, 3, 4]
    whole = Path("out.jsonl").read_text()
    assert [(at, len(tokens)) for at, _, tokens in essence(whole)] == [(at, 2) for at in range(5)]
    monkeypatch.delattr("kvchat.api.loader.load_llama")
    assert "None is missing" in run("--threads", 1).err and Path("out.jsonl").read_text() == whole


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda: None, ["--seed", 1], "another --seed"),
        (lambda: None, ["Be brief."], "another prompt"),
        (lambda: write_rows([2, 3]), [], "another prompt"),
        (lambda: write_rows([2]), [], "1 answer to this batch"),
        (lambda: Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace("text", "t")), [], "edited"),
        (lambda: Path("out.jsonl").write_text(Path("out.jsonl").read_text() + "mine"), [], "added to"),
        (lambda: Path("out.jsonl").write_text("mine"), [], "edited"),
        (lambda: Path(".out.jsonl.kvchat").rename("gone"), [], "another command"),
        (lambda: Path(".out.jsonl.kvchat/command").write_text("["), [], "another command"),
    ],
)
def test_another_command_s_file_is_refused_and_left_alone(run, change, flags, cause):
    write_rows([2, 2])
    run()
    change()
    before = Path("out.jsonl").read_bytes()
    run(*flags).assert_refused(2, cause)
    assert Path("out.jsonl").read_bytes() == before
    Path("out.jsonl").unlink()
    assert run(*flags).status == 0


def test_rows_may_be_added_and_failed_ones_removed(run, asked, parrot):
    flags = ("{a}", "-m", parrot("Yes"))
    Path("in.csv").write_text("id,a\n1,\n2,x\n3,\n4,y\n")
    assert run(*flags, batch="in.csv", output="out.csv").status == 2
    Path("in.csv").write_text("id,a\n\n2,x\n5,new\n4,y\n")
    asked.clear()
    assert run(*flags, batch="in.csv", output="out.csv").status == 0 and asked == [2]
    assert table() == [["id", "a", "answer"], ["2", "x", "Yes"], ["5", "new", "Yes"], ["4", "y", "Yes"]]


def test_answers_that_wait_find_their_rows_and_lines_again(run, asked, monkeypatch):
    Path("in.txt").write_text("a\nb\nc\n")
    run("-n", 1, batch="in.txt")
    Path("in.txt").write_text("y\na\nb\nc\n")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(OutputFile, "_append", Mock(side_effect=Killed))
        run("-n", 1, batch="in.txt")
    Path("in.txt").write_text("z\ny\na\nb\nc\n")
    asked.clear()
    assert run("-n", 1, batch="in.txt").status == 0 and asked == [0]
    assert [json.loads(line)["line"] for line in Path("out.jsonl").read_text().splitlines()] == [1, 2, 3, 4, 5]
    assert "None is missing" in run("-n", 1, batch="in.txt").err


def test_a_text_that_replaces_a_half_written_row_is_not_overwritten(run, monkeypatch):
    write_rows([2])
    append = OutputFile._append

    def dying(self, entry, text):
        append(self, entry, text[:5])
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(OutputFile, "_append", dying)
        run()
    Path("out.jsonl").write_text("mine")
    run().assert_refused(2, "edited")
    assert Path("out.jsonl").read_text() == "mine"


def test_a_file_that_has_lost_its_end_is_taken_up(run):
    write_rows([2, 2, 2])
    run()
    whole = Path("out.jsonl").read_text()
    Path("out.jsonl").write_text(whole[: len(whole) // 2])
    assert "cut-off" in run().err and essence(Path("out.jsonl").read_text()) == essence(whole)
    assert whole[: len(whole) // 2].endswith(Path(".out.jsonl.kvchat/cut-off").read_text())


def test_wrong_places_are_refused(cli, run):
    write_rows([2])
    for output, cause in (("in.jsonl", "itself"), (".", "is none"), ("-", "is none"), ("no/out", "folder")):
        run(output=output).assert_refused(2, cause)
    cli("complete", "Hello", "--output", "out.txt").assert_refused(2, "--batch")
    run()
    with filelock.FileLock(".out.jsonl.kvchat/lock"):
        run().assert_refused(2, "Another run")


@pytest.mark.parametrize(
    "content",
    [
        'ID,Text\n-1,"a\nb"\n@x,é\n'.encode(),
        '\ufeffMy title;\r\n;\r\nID;Text\r\n-1;"a\r\nb"\r\n;\r\n@x;é\r\n'.encode(),
        'ID\tText\n-1\t"a\nb"\n@x\té\n'.encode("utf-16"),
    ],
)
def test_a_table_gets_its_columns_and_answers_that_stay_text(run, parrot, content):
    Path("in.csv").write_bytes(content)
    assert run("Say {text}", "-m", parrot("=1+1", '\x1b,"'), batch="in.csv", output="out.csv").status == 0
    answer = "'=1+1␛,\""
    assert table() == [["ID", "Text", "answer"], ["-1", "a\nb", answer], ["'@x", "é", answer]]


def test_a_table_s_own_answers_and_failed_rows_stay(run, parrot):
    Path("in.csv").write_text("prompt,Answer\n,no\nb,gold\n")
    assert run("-m", parrot("Yes"), "--samples", 2, batch="in.csv", output="out.csv").status == 2
    rows = [["", "no", "0", ""], ["b", "gold", "0", "Yes"], ["b", "gold", "1", "Yes"]]
    assert table() == [["prompt", "Answer", "sample", "answer_2"], *rows]


def test_lines_make_a_table_too_and_a_folder_leaves_out_the_output(run, parrot):
    Path("work").mkdir()
    Path("work/notes.txt").write_text("notes")
    Path("work/in.txt").write_text("a\n")
    flags = ("Say:", "-f", "work", "-m", parrot("Yes"))
    assert [run(*flags, batch="work/in.txt", output="work/out.csv").status for _ in range(2)] == [0, 0]
    assert table("work/out.csv") == [["prompt", "answer"], ["a", "Yes"]]
