"""The flags and chat commands for constraints, reasoning, tools and scores."""

import json

import pytest

from tests.support import edit_json
from tests.tool_use import TOOLS, template_for

SCHEMA = {"type": "object", "properties": {"é": {"const": 1}}, "required": ["é"], "additionalProperties": False}
THINKER = ("<think>", "Hm.", "</think>", "\n\n", "Yes.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", None])
def test_a_schema_is_a_file_as_people_save_it_or_json_itself(cli, tmp_path, encoding):
    given = json.dumps(SCHEMA, indent=2, ensure_ascii=False)
    if encoding:
        (tmp_path / "s.json").write_text(given + "\n", encoding, newline="\r\n")
        given = tmp_path / "s.json"
    outcome = cli("complete", "hi", "--schema", given, "--seed", 0)
    assert (json.loads(outcome.out), outcome.err) == ({"é": 1}, "")


def test_a_batch_line_s_constraint_takes_the_place_of_the_flag_s(cli):
    lines = [{}, {"options": {"regex": "x{3}"}}, {"options": {"schema": {"not": {}}}}, {"options": {"schema": SCHEMA}}]
    stdin = "\n".join(json.dumps({"prompt": "hi"} | line) for line in lines)
    first, second, bad, last = cli("complete", "--batch", "-", "--choice", "a", stdin=stdin).objects
    assert (first["answer"], second["answer"], json.loads(last["answer"])) == ("a", "xxx", {"é": 1})
    assert '"not"' in bad["error"]


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        (["--schema", '{"type": "array", "contains": {}}'], "contains"),
        (["--schema", "{type: 1}"], "line 1, column 2"),
        (["--schema", "missing.json"], "Cannot read"),
        (["--regex", "("], "--regex"),
        (["--choice", "a", "--regex", "a"], "--choice"),
        (["--tools", "{}"], "must be a list"),
        (["--top-logprobs", 2], "--json"),
        (["--frequency-penalty", 3], "--frequency-penalty"),
    ],
)
def test_bad_flags_are_refused_before_a_model_is_loaded(cli, flags, word):
    for command in (["complete", "hi"], ["chat"]):
        cli(*command, "-m", "./no-model", *flags).assert_refused(2, word)


def test_reasoning_is_printed_unless_hidden(cli, parrot):
    flags = ["-m", parrot(*THINKER), "--temp", 0]
    assert cli("complete", "hi", *flags).out == "<think>Hm.</think>\n\nYes.\n"
    assert cli("complete", "hi", *flags, "--hide-reasoning").out == "Yes.\n"
    assert cli("complete", "hi", *flags, "--hide-reasoning", "--samples", 2).out == "Yes.\nYes.\n"
    assert cli("chat", *flags, "--hide-reasoning", stdin="hi").out == "Yes.\n"
    (reply,) = cli("complete", "hi", *flags, "--json").objects
    assert (reply["text"], reply["reasoning"], reply["answer"]) == ("".join(THINKER), "Hm.", "Yes.")
    assert reply["tool_calls"] == [] and "top_logprobs" not in reply and "prompt_logprobs" not in reply


def test_calls_are_reported(cli, parrot, tmp_path):
    (tmp_path / "t.jinja").write_text(template_for("hermes"))
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    model = parrot("<tool_call>", '{"name": "clock", "arguments": {"hour": 3}}', "</tool_call>")
    flags = ["-m", model, "--chat-template", tmp_path / "t.jinja", "--tools", tmp_path / "tools.json"]
    for command in ("complete", "chat"):
        (reply,) = cli(command, *flags, "--json", stdin="hi").objects
        assert (reply["answer"], reply["tool_calls"]) == ("", [{"name": "clock", "arguments": {"hour": 3}}])
        assert 'clock with {"hour": 3}' in cli(command, *flags, "--hide-reasoning", stdin="hi").err


def test_scores_and_penalties(cli):
    flags = ["--temp", 0, "-n", 30, "--ignore-eos", "--json", "--top-logprobs", 2, "--prompt-logprobs"]
    (plain,) = cli("complete", "hi", *flags).objects
    assert [(top[0]["id"], top[0]["logprob"]) for top in plain["top_logprobs"]] == [
        *zip(plain["token_ids"], plain["logprobs"])
    ]
    assert plain["top_logprobs"][0][1].keys() == {"id", "text", "logprob"}
    assert len(plain["prompt_logprobs"]) == len(plain["prompt_ids"]) and plain["prompt_logprobs"][0] is None
    for flag in ("--frequency-penalty", "--presence-penalty"):
        (penalised,) = cli("complete", "hi", *flags, flag, -2).objects
        assert len(set(penalised["token_ids"])) < len(set(plain["token_ids"]))


def test_a_logit_bias_is_a_flag_a_setting_and_a_line_s_option(cli):
    flags = ["-n", 2, "--logit-bias", "40=100", "--logit-bias", "41=-1.5"]
    (reply,) = cli("complete", "hi", "--json", *flags).objects
    line = '{"prompt": "hi", "options": {"logit_bias": {"42": 100}}}'
    (row,) = cli("complete", "--batch", "-", *flags, stdin=line).objects
    turns = cli("chat", "--json", *flags, stdin="hi\n/set logit-bias 43=100 44=1\nhi").objects
    turns += cli("chat", "--json", "--resume", stdin="hi").objects
    assert [each["token_ids"] for each in (reply, row, *turns)] == [[token] * 2 for token in (40, 42, 40, 43, 43)]
    for pair, word in (("40", "42=-100"), ("a=1", "token ids"), ("40=nan", "-100 to 100"), ("320=1", "end at 319")):
        cli("complete", "hi", "--logit-bias", pair).assert_refused(2, "--logit-bias", word)


def test_a_chat_s_schema_is_set_saved_and_removed(cli, saved):
    lines = ["one", f"/schema {json.dumps(SCHEMA)}", '/schema {"type": "array", "uniqueItems": true}', "two"]
    outcome = cli("chat", "--choice", "a", stdin="\n".join(lines))
    assert outcome.status == 2 and "uniqueItems" in outcome.err
    outcome = cli("chat", "--resume", stdin="three\n/schema off\n/set regex b\nfour")
    cli("chat", "--resume", "--regex", "c", stdin="five")
    first, second, third, fourth, fifth = saved()[1::2]
    assert (first, fourth, fifth) == ("a", "b", "c") and json.loads(second) == json.loads(third) == {"é": 1}
    assert "no schema" in outcome.err


def test_a_saved_schema_that_conflicts_with_a_flag_can_be_removed(cli):
    cli("chat", stdin='/schema {"const": 1}\nhi')
    outcome = cli("chat", "--resume", "--stop", "x", "-n", 2, "--json", stdin="/schema off\nho")
    assert (outcome.status, len(outcome.objects)) == (0, 1)


@pytest.mark.parametrize("how", [[], ["--json"], ["--samples", 2], ["--batch", "-"]], ids=str)
@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--schema", '{"type": "array", "minItems": 9}', "-n", 2], 3),
        (["--regex", "q{50}", "-n", 2], 3),
        (["--regex", "q{500}", "-c", 64], 3),
        (["--choice", "q" * 50, "-n", 2], 3),
        (["--choice", "q", "-n", 1], 0),
        (["--ignore-eos", "-n", 2], 0),
    ],
    ids=str,
)
def test_a_constrained_answer_that_is_cut_short_has_its_own_exit_status(cli, how, flags, status):
    outcome = cli("complete", *how, *flags, stdin="hi")
    assert outcome.status == status and outcome.out
    assert not status or "cut off" in outcome.err or "reached --max-tokens" in outcome.err


def test_in_a_batch_a_line_s_own_constraint_counts_and_a_bad_line_counts_more(cli):
    run = ["complete", "--batch", "-", "-n", 2]
    constrained = '{"prompt": "hi", "options": {"regex": "q{50}"}}\n'
    assert cli(*run, stdin=constrained + '{"prompt": "hi"}').status == 3
    assert cli(*run, stdin=constrained + "{}").status == 2
    assert cli(*run, "--regex", "q{50}", stdin='{"prompt": "hi", "options": {"regex": null}}').status == 0


def test_a_required_call_that_is_cut_short_has_that_status_too(cli, editable):
    edit_json(editable / "tokenizer_config.json", chat_template=template_for("hermes"))
    tools = '[{"type": "function", "function": {"name": "weather"}}]'
    run = ["complete", "hi", "-m", editable, "--tools", tools, "-n", 2]
    assert (cli(*run, "--tool-choice", "required").status, cli(*run).status) == (3, 0)
