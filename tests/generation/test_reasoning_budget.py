"""Reasoning is closed after so many tokens, whoever opened it."""

import json
from dataclasses import replace

import pytest

import kvchat
from kvchat import Options, ToolCall, UsageError
from kvchat.text.calls import QWEN
from tests.scripts import Script, write_with_tokens
from tests.server.conftest import CHAT, job_for
from tests.support import TEMPLATE, load_running_ahead
from tests.tool_use import LIKE_QWEN_3_5, TOOLS

HI = {"role": "user", "content": "hi"}
GREEDY = Options(temperature=0, max_tokens=200)
PREFILLED = {"messages": [HI, {"role": "assistant", "content": "<think>"}], "continue_final_message": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_tokens(tmp_path_factory.mktemp("thinker"), ["<|im_end|>", "<think>", "</think>"], LIKE_QWEN_3_5)


@pytest.fixture
def say(monkeypatch, folder):
    return Script(monkeypatch, folder).say


@pytest.mark.parametrize(
    ("budget", "text"),
    [(1, "x\n</think>Yes"), (2, "xy\n</think>Yes"), (3, "xyé\n</think>Yes"), (5, "xyéz\n</think>Yes"), (6, None)],
)
def test_it_counts_tokens_and_ends_no_character_halfway(folder, say, budget, text):
    say("xyéz</think>Yes<|im_end|>")
    reply = kvchat.load(folder).complete("hi", replace(GREEDY, reasoning_budget=budget))
    assert (reply.text, reply.answer) == (text or "xyéz</think>Yes", "Yes")


def test_none_is_asked_of_the_template_or_else_closed_at_once(folder, say):
    options = replace(GREEDY, reasoning_budget=0)
    engine = kvchat.load(folder)
    say("Yes<|im_end|>")
    chat = engine.converse()
    for reply in (engine.complete("hi", options), chat.send("hi", options)):
        assert engine.decode(reply.prompt_ids).endswith("<think>\n\n</think>\n\n") and reply.text == "Yes"
    assert engine.encode({"prompt": "hi", "options": {"reasoning_budget": 0}}) == reply.prompt_ids
    assert engine.decode(chat.retry(GREEDY).prompt_ids).endswith("<think>\n")
    say("<think>xyz</think>Yes<|im_end|>")
    assert kvchat.load(folder, chat_template=TEMPLATE).complete("hi", options).text == "<think></think>Yes"
    assert engine.complete("So", options, raw=True).answer == "Yes"


def test_a_closing_tag_that_has_begun_is_completed(tiny, monkeypatch):
    Script(monkeypatch, tiny).say("x</think>Yes<|im_end|>")
    engine = kvchat.load(tiny)
    for budget in (1, 2, 3, 4):
        assert engine.complete(PREFILLED, replace(GREEDY, reasoning_budget=budget)).text == "x</think>Yes"


def test_a_call_that_ends_the_reasoning_is_not_cut_but_a_draft_does_not_escape(folder, say):
    engine = kvchat.load(folder)
    options = replace(GREEDY, reasoning_budget=20, tools=TOOLS)
    call = QWEN.write([{"name": "clock", "arguments": {"hour": 3}}])
    say(f"{call}\n{call}<|im_end|>")
    assert engine.complete("hi", replace(options, max_tokens=400)).tool_calls == [ToolCall("clock", {"hour": 3})] * 2
    say(f"{call}\n{'x' * 20}</think>Yes<|im_end|>")
    reply = engine.complete("hi", options)
    assert reply.answer == "Yes" and reply.reasoning.rstrip("x") == f"{call}\n" and reply.reasoning.count("x") < 20


def test_drafts_samples_and_running_ahead_change_nothing(folder, eager_drafts):
    options = Options(reasoning_budget=6, regex="[ab]{3}", seed=1, temperature=1)

    def replies(engine):
        return [(each.text, each.token_ids) for each in engine.complete_many(["hi"], options, samples=3)]

    engine = kvchat.load(folder, draft="none", kv_dtype="f32")
    expected = replies(engine)
    assert replies(kvchat.load(folder, draft=str(folder), kv_dtype="f32")) == expected
    assert replies(load_running_ahead(folder, draft="none", kv_dtype="f32")) == expected
    assert len({text for text, _ in expected}) == 3
    for text, ids in expected:
        assert 6 <= ids.index(engine.encode("</think>", raw=True)[-1]) <= 10
        assert len(text.rpartition("</think>")[2].lstrip("\n")) == 3


def test_every_way_in_takes_it(folder, say, cli, home):
    say("xyz</think>Yes<|im_end|>")
    (row,) = cli("complete", "hi", "-m", folder, "--reasoning-budget", 1, "--json").objects
    assert (row["reasoning"], row["answer"]) == ("x", "Yes")
    line = json.dumps({"prompt": "hi", "options": {"reasoning_budget": 2}})
    assert cli("complete", "-m", folder, "--batch", "-", stdin=line).objects[0]["reasoning"] == "xy"
    assert cli("chat", "-m", folder, "--json", stdin="/set reasoning-budget 1\nhi\n").objects[0]["reasoning"] == "x"
    assert cli("chat", "-m", folder, "--resume", "--json", stdin="more\n").objects[0]["reasoning"] == "x"
    assert job_for(CHAT, {"messages": [HI], "reasoning_budget": 4}).asked.options.reasoning_budget == 4
    with pytest.raises(UsageError, match="at least 0"):
        Options(reasoning_budget=-1)
