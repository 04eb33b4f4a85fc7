"""An error names arguments, and each front end spells them in its own way."""

import ast
import pickle
import re
from dataclasses import fields
from pathlib import Path

import pytest

import kvchat
from kvchat.api.settings import Settings
from tests.support import edit_json


def test_python_the_flags_the_chat_and_a_batch_line_each_have_their_spelling(cli):
    with pytest.raises(kvchat.UsageError, match=r"^`top_k` must be") as raised:
        kvchat.Options(top_k=-1)
    assert raised.value.arguments == pickle.loads(pickle.dumps(raised.value)).arguments == ["top_k"]
    assert type(str(raised.value)) is str
    assert "Error: --top-k must be" in cli("complete", "hi", "--top-k", -1).err
    assert "Error: top-k must be" in cli("chat", stdin="/set top_k -1").err
    line = '{"prompt": "hi", "options": {"top_k": -1}}'
    assert "In the options, top_k must be" in cli("complete", "--batch", "-", stdin=line).objects[0]["error"]


def test_a_notice_names_the_flag(cli, editable):
    edit_json(editable / "tokenizer_config.json", chat_template=[{"name": "rag", "template": "x"}])
    assert "Give one with --chat-template." in cli("complete", "hi", "-n", 1, "-m", editable).err


def test_a_suggested_value_follows_its_flag(cli):
    assert re.search(r"--max-batch \d+ would fit", cli("complete", "hi", "--max-batch", 10**9).err)


@pytest.mark.parametrize("text", ["`top_k`", "{top_k}", "{}", "%s"])
def test_a_user_s_text_is_never_respelled(cli, text):
    cli("complete", "hi", "--tool-choice", text).assert_refused(2, "--tool-choice must be", f"got '{text}'")
    cli("complete", "hi", "-f", text).assert_refused(2, f"Cannot read {text}:")
    line = f'{{"prompt": "hi", "options": {{"top_p": "{text}"}}}}'
    assert f"got '{text}'" in cli("complete", "--batch", "-", stdin=line).objects[0]["error"]


def test_an_error_keeps_its_flags_when_the_chat_adds_to_it(cli, tmp_path):
    (tmp_path / "a").write_text("q" * 30)
    said = cli("chat", "-c", 128, stdin=f"/file {tmp_path}/a\n{'q' * 100}").err
    assert "raise --context" in said and "No longer attached" in said


@pytest.mark.slow
def test_no_message_of_the_library_has_an_argument_as_mere_text():
    names = [each.name for each in (*fields(kvchat.Options), *fields(Settings))] + ["samples", "system", "raw"]
    in_backticks = re.compile(rf"`({'|'.join(names)})[`=]")
    found = []
    for path in Path(kvchat.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        found += [f"{path}:{node.lineno}" for node in texts if in_backticks.search(str(node.value))]
    assert found == [], "Write it as naming('... {context}')."
