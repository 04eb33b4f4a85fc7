"""The mistakes of a first day. Each must be told what to do instead."""

import pytest

PLUGIN = """
from dataclasses import dataclass
from kvchat.plugin import ForgettingStrategy

class Undecorated(ForgettingStrategy):
    depth: int = 0

    def score(self, held):
        return held.key
"""


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("complete Why is it", "Put the whole prompt in quotes"),
        ("chat hello", "after `kvchat complete`"),
        ("serve 135m", "A model goes after -m"),
        ("models pull x", "Did you mean --pull?"),
        ("doctor now", "Unexpected 'now'. Drop that"),
        ("run", "The commands are chat, complete,"),
        ("-m x chat", "-m goes after the command"),
        ("chat --raw", "not a flag of chat, but of complete, compare."),
        ("complete --tmp 1", "--temp"),
        ("complete hi -n", "requires an argument. See"),
        ("complete hi -s paged,keydiff", "one name at a time"),
        ("complete hi -s keydiff:64", "key=value"),
        ("complete hi --draft lokup", "--draft takes auto, none, lookup or a model"),
        ("compare -c 128 -n 2", "Raise --context, or lower --depth, --prompt-tokens or --max-tokens."),
    ],
)
def test_a_refusal_names_the_remedy(cli, line, remedy):
    outcome = cli(*line.split())
    assert outcome.status and not outcome.out
    assert remedy in outcome.err


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["complete", __file__], "use --file"),
        (["complete", "hi", "--stop", "\\n"], "For a line break"),
        (["compare", "-s", "paged", "keydiff", "--repeats", 1], "a -s of its own"),
    ],
)
def test_what_is_valid_but_hardly_meant_runs_with_a_hint(cli, arguments, hint):
    outcome = cli(*arguments, "-n", 1)
    assert outcome.status == 0
    assert hint in outcome.err


def test_help_wins_over_a_stray_word(cli):
    assert "Examples:" in cli("chat", "hello", "--help").out


def test_a_plugin_s_author_is_told_what_to_correct(cli, tmp_path):
    (path := tmp_path / "mine.py").write_text(PLUGIN)
    assert "@dataclass" in cli("complete", "hi", "-s", f"{path}:Undecorated:depth=1").err
    failed = cli("complete", "hi", "-s", f"{path}:Undecorated:budget=32", "-n", 64, "--ignore-eos")
    assert "Correct its score()" in failed.err and "must return" not in failed.err


def test_a_template_s_syntax_error_has_its_line(cli, tmp_path):
    (path := tmp_path / "bad.jinja").write_text("one\ntwo\n{% if %}")
    assert "in line 3" in cli("complete", "hi", "--chat-template", path).err


def test_the_chat_says_where_a_setting_is_and_what_a_change_drops(cli):
    lines = ["/set schema x", "/set context 9", "/set tempp 1", "/set choice red", "/set regex a", "/system off"]
    said = cli("chat", "--no-save", stdin="\n".join(lines)).err
    for words in ("Use /schema", "with --context", "mean temp?", 'choice default, regex "a"', "template's own"):
        assert words in said


@pytest.mark.parametrize(
    ("variable", "value", "flag"),
    [
        ("KVCHAT_STRATEGY", "absent", "--strategy"),
        ("KVCHAT_STRATEGY", "paged:page_size=0", "--strategy"),
        ("KVCHAT_STRATEGY", "absent.py:Mine", "--strategy"),
        ("KVCHAT_KV_DTYPE", "absent", "--kv-dtype"),
        ("KVCHAT_CONTEXT", "99999", "--context"),
        ("KVCHAT_THREADS", "0", "--threads"),
    ],
)
def test_an_error_names_the_variable_that_set_the_bad_value(cli, monkeypatch, variable, value, flag):
    monkeypatch.setenv(variable, value)
    cli("complete", "hi").assert_refused(2, f"{flag} was set by {variable}.")
    typed = cli("complete", "hi", flag, value)
    assert typed.status == 2 and "KVCHAT_" not in typed.err
    unrelated = cli("complete", " ", "--samples", 0)
    assert unrelated.status == 2 and "KVCHAT_" not in unrelated.err


def test_a_variable_is_blamed_for_a_model_and_for_what_only_a_model_shows(cli, tiny, monkeypatch):
    assert "KVCHAT_" not in cli("complete", "hi", "--draft", "./absent").err
    monkeypatch.setenv("KVCHAT_MODEL", "./absent")
    cli("complete", "hi").assert_refused(1, "--model was set by KVCHAT_MODEL.")
    for strategy in ("paged:page_size=99999", "keydiff:budget=99999"):
        monkeypatch.setenv("KVCHAT_STRATEGY", strategy)
        cli("complete", "hi", "-m", tiny).assert_refused(2, "--strategy was set by KVCHAT_STRATEGY.")


def test_a_variable_is_not_blamed_for_another_flag_with_its_value(cli, monkeypatch):
    monkeypatch.setenv("KVCHAT_KV_DTYPE", "f16")
    monkeypatch.setenv("KVCHAT_API_KEY", "f16")
    outcome = cli("serve", "-q", "f16")
    assert outcome.status == 2 and "KVCHAT_" not in outcome.err


@pytest.mark.parametrize("flag", ["--input-first", "--one-tool-call"])
def test_a_flag_with_nothing_to_act_on_says_so(cli, flag):
    outcome = cli("complete", "hi", "-n", 1, flag)
    assert outcome.status == 0 and f"{flag} changes nothing" in outcome.err


def test_those_flags_are_quiet_when_they_act(cli):
    assert "changes nothing" not in cli("complete", "hi", "-n", 1, "--input-first", stdin="text").err
    tools = '[{"type": "function", "function": {"name": "now"}}]'
    assert "changes nothing" not in cli("complete", "hi", "-n", 1, "--one-tool-call", "--tools", tools).err
    assert "changes nothing" not in cli("complete", "--batch", "-", "-n", 1, "--one-tool-call", stdin="hi").err
