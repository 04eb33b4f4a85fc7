"""`complete --batch` with a CSV or TSV file."""

import csv
import io
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.cli.batch_table import BatchTable
from kvchat.cli.prompts import Instruction

POEM = "Roses are red,\nviolets are blue"


@pytest.fixture
def run(cli, tmp_path):
    def with_table(data, *arguments, name="q.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return cli("complete", *arguments, "--batch", tmp_path / name, "-n", 1)

    return with_table


def prompts(outcome):
    return [row.get("prompt_ids") for row in outcome.objects]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("q.csv", f'id,prompt\n01,"{POEM}"\n2,Café?\n'),
        ("q.CSV", f'\ufeffID;Prompt;\r\n01;"{POEM}";\r\n;;\r\n2;Café?;\r\n'),
        ("q.csv", f'id,prompt\r\n01,"{POEM}"\r\n2,Café?\r\n'.encode("cp1252")),
        ("q.csv", f'sep=;\nMy questions\n\nprompt; id\n"{POEM}"; 01\nCafé?; 2'),
        ("q.tsv", f'id\tprompt\r\n01\t"{POEM}"\r\n2\tCafé?\r\n'.encode("utf-16")),
        ("q.csv", f'Title\rid,prompt\r01,"{POEM}"\r2,Café?\r'),
    ],
    ids=["clean", "semicolons", "windows-1252", "title", "utf-16", "old mac"],
)
def test_each_row_is_one_prompt_with_its_id(run, engine, name, data):
    outcome = run(data, name=name)
    assert outcome.status == 0 and prompts(outcome) == [engine.encode(POEM), engine.encode("Café?")]
    assert [row["id"] for row in outcome.objects] == ["01", "2"]


CELLS = st.text('ab ,;|\t"\n{}é', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"), st.sampled_from([0, csv.QUOTE_ALL]))
def test_whatever_a_spreadsheet_writes_comes_back(rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("a", "b"), *rows])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "q.csv")).write_bytes(text.getvalue().encode())
        table = BatchTable(path, Instruction("<{b}><{a}>", "", files_lead=True, input_first=False))
        assert [row.prompt for row in table] == [f"<{b}><{a}>" for a, b in rows]


def test_the_argument_names_columns_and_files_stay_as_they_are(run, engine, tmp_path):
    (notes := tmp_path / "notes").write_text("{city}")
    argument = 'Is {City} in {the land}? Say {"yes": 1} or {{no}}.'
    outcome = run("city,The land,notes\n{the land},Peru,x\nOslo,,y", argument, "-f", notes)
    file = f"{notes}:\n```\n{{city}}\n```"
    expected = [f'{file}\n\nIs {words}? Say {{"yes": 1}} or {{no}}.' for words in ("{the land} in Peru", "Oslo in ")]
    assert prompts(outcome) == list(map(engine.encode, expected))
    assert "not used: notes." in outcome.err and "'the land' is empty in 1 row, first in line 3" in outcome.err
    assert prompts(run("prompt\nhi", "Do it.", "--input-first")) == [engine.encode("hi\n\nDo it.")]


def test_a_bad_row_fails_alone_under_its_line_number(run):
    outcome = run(f'id,prompt\n1,"{POEM}"\n2,Hello, world\n3,\n4\n5,{"long" * 40_000}\n6,fine')
    assert outcome.status == 2 and [row["line"] for row in outcome.objects] == [2, 4, 5, 6, 7, 8]
    first, *bad, last = outcome.objects
    words = ["this row has 3", "nothing under prompt", "this row has 1", "context"]
    assert "text" in first and "text" in last and all(each in row["error"] for each, row in zip(words, bad))


@pytest.mark.parametrize(
    ("data", "arguments", "words"),
    [
        ("Why?\nHow?", [], "no column 'prompt'"),
        ("id;city\n1;Oslo", ["Where is {ctiy}?"], "Did you mean city?"),
        ('prompt\nfine\n"never closed\nlost', [], "line 3"),
        ("prompt,Prompt\na,b", [], "two columns"),
        ("id,prompt\n", [], "no rows"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused(run, data, arguments, words):
    run(data, *arguments).assert_refused(2, words)


def test_a_table_under_another_name_is_not_read_line_by_line(cli, run):
    cli("complete", "--batch", "-", stdin=f'id,prompt\n1,"{POEM}"').assert_refused(2, "*.csv")
    run("id\tcity\n1\tOslo", "Where is {city}?", name="q.txt").assert_refused(2, "*.csv")
    assert run("Write a reply that is kind, prompt, and short", name="q.txt").status == 0


@pytest.mark.parametrize("title", ["Country\n\n", "Country,\n"])
def test_a_title_is_not_taken_for_the_heading(run, engine, title):
    table = f"{title}id,country\na,France"
    assert prompts(run(table, "{country}")) == [engine.encode("France")]
    run(table, "{contry}").assert_refused(2, "id, country")


@pytest.mark.parametrize(
    "table", ["word\na\nword, too\nb, c\nd", "id,word\n1,a,b\n2,word\n3,c", "id,word\n,,,\n1,Word\n2,c"]
)
def test_a_row_is_not_taken_for_the_heading(run, table):
    assert "The heading of" not in run(table, "{word}").err
