import io
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from kvchat.cli.chat import markdown, styling
from kvchat.core.tags import REASONING_TAGS

HINDI = "भारत की राजधानी दिल्ली है और यहाँ की भाषा हिंदी है। " * 6


def render(*chunks, width=40, look_ahead=False):
    stream, rows = markdown.MarkdownStream(Console(file=io.StringIO(), width=width)), []
    for chunk in chunks:
        rows += stream.feed(chunk)
        assert not look_ahead or all(row.cell_len < width for row in stream.preview())
    return rows + stream.finish()


def plain(*chunks, **options):
    return [row.plain.rstrip() for row in render(*chunks, **options)]


@pytest.mark.parametrize(
    "line",
    [
        r"C:\new\_old",
        "[bold]a[/] :smile:",
        "<div>&amp;</div>",
        "2*3*4 and x**2 + y**2",
        "a * b * c",
        "__init__.py",
        "snake_case_name and _private_var_",
        "rm *.c, *.h src/*/lib/**/*.py",
        "int *a, *b; match .* or .*",
        "f(*args, **kwargs)",
        ">>> print(1)",
        ">= 5 items",
        "+ added",
        r"\(x\) \[y\]",
        "[docs](https://example.org)",
        "#include <x>",
        "7. seventh",
        "| a | b",
    ],
)
def test_what_is_not_emphasis_stays_as_written(line):
    assert plain(line) == [line]


@pytest.mark.parametrize(
    "line",
    ["*a*", "**Note:** x", "**bold**face", "***both***", "**a *b* c**", "(*so, so.*)", "这是**重点**内容", "**`x`**"],
)
def test_emphasis_loses_its_stars(line):
    assert plain(line) == [re.sub("[*`]", "", line)] and render(line)[0].spans


@pytest.mark.parametrize(
    "line",
    ["**提示：**明天下雨", "他说**“好”**就走了", "*注意：*不要", "**주의:**내일", "**Note:**x", "GPT**（模型）**是"],
)
def test_emphasis_may_end_in_punctuation_before_a_letter(line):
    test_emphasis_loses_its_stars(line)


def test_rows_fit_a_terminal_that_gives_each_spacing_vowel_sign_a_cell():
    rows = plain(HINDI, look_ahead=True)
    assert " ".join(rows) == HINDI.strip()
    assert all(sum(unicodedata.category(each) != "Mn" for each in row) < 40 for row in rows)


@pytest.mark.parametrize(("opening", "closing"), REASONING_TAGS.items())
def test_reasoning_is_dim_up_to_its_own_closing_tag(opening, closing):
    rows = render(f"{opening}hmm\nwell{closing}answer")
    assert [row.plain for row in rows if not row.spans] == ["answer"] and len(rows) == 3


def test_fences_in_lists_pipes_in_code_tabs_and_crlf():
    assert plain("- ```make\r\n\tcc\r\n```\r\n**a**") == ["- ─── make", "\tcc", "───", "a"]
    assert plain("| a | b |\n|-|-|\n| `x|y` | z |")[2] == "x|y   z"


def test_blocks():
    source = "## Title\nroses\nviolets\n\n- a long item that has to wrap onto the next row\n  1. *inner*\n> quote\n---"
    assert plain(source) == [
        *("Title", "roses", "violets", ""),
        *("• a long item that has to wrap onto the", "  next row", "  1. inner", "▌ quote", "─" * 39),
    ]
    assert plain("| a | n |\n|---|--:|\n| **x** | 10 |\nend") == ["a    n", "──────", "x   10", "end"]


def test_code_is_verbatim_and_a_string_is_followed_across_lines():
    code = ['x = """', "# **not** a comment", "```", '"""', "# a comment"]
    rows = render("\n".join(["````python", *code, "````", "**after**"]))
    assert [row.plain for row in rows[1:]] == [*code, "───", "after"]
    assert rows[2].spans[0].style == rows[4].spans[0].style != rows[5].spans[0].style


MARKS = [
    "\n",
    "\n",
    " ",
    "  ",
    "**",
    "*",
    "`",
    "\n```\n",
    "\n```c\n",
    "\n- ",
    "\n> ",
    "\n# ",
    "|",
    "\n|-|-|\n",
    "\t",
    "\x1b",
]
PIECES = st.lists(
    st.sampled_from([*MARKS, "<think>", "</think>", "word ", "ab " * 30, "界" * 50, "x" * 90, HINDI[:70], "[THINK]"])
    | st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Cf"]), max_size=4),
    max_size=30,
)


@pytest.mark.slow
@given(PIECES, st.integers(12, 60), st.integers(1, 9))
def test_any_text_keeps_its_letters_however_it_arrives(pieces, width, step):
    text = "".join(pieces)
    whole = render(text, width=width)
    chunked = render(*(text[at : at + step] for at in range(0, len(text), step)), width=width, look_ahead=True)
    assert [(row.plain, row.spans) for row in chunked] == [(row.plain, row.spans) for row in whole]
    shown = "".join(row.plain for row in whole)
    assert sorted(re.findall(r"\w", shown)) == sorted(re.findall(r"\w", text)) and "\x1b" not in shown


@pytest.mark.parametrize(
    ("opening", "token"),
    [
        ("", "word "),
        ("", "x"),
        ("", "- item\n"),
        ("`", "open "),
        ('```python\n"""', "a\n"),
        ("```js\n", "f(x);"),
        ("<think>", "hmm "),
        ("| a |\n|-|\n", "| b |\n"),
    ],
)
def test_the_work_for_a_token_does_not_grow_with_the_reply(monkeypatch, opening, token):
    wrap, work = markdown.Text.wrap, []
    monkeypatch.setattr(markdown.Text, "wrap", lambda text, *a, **k: work.append(len(text)) or wrap(text, *a, **k))
    monkeypatch.setattr(styling, "_LONGEST_OPEN_CODE", 200)
    stream, costs = markdown.MarkdownStream(Console(file=io.StringIO(), width=40)), []
    stream.feed(opening)
    for _ in range(200):
        work.clear()
        stream.feed(token * 5)
        stream.preview()
        costs.append(sum(work) + len(stream._code.open_code))
    assert max(costs[100:]) <= 1.1 * max(costs[:100])
