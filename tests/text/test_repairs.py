"""Conversations that a template rejects as they are, and messages with fields of a client's own."""

import difflib
import re
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat import UsageError
from kvchat.text.attempts import best_attempt
from kvchat.text.load_tokenizer import load_tokenizer
from kvchat.text.messages import check_messages
from kvchat.text.streaming import decode
from kvchat.text.template import ChatTemplate
from tests.support import TEMPLATE
from tests.tool_use import LIKE_GEMMA, LIKE_GPT_OSS, LIKE_GRANITE_3, LIKE_LLAMA, LIKE_NEMO, LIKE_R1, picky, rejecting


@pytest.fixture(scope="module")
def template(tiny):
    tokenizer = load_tokenizer(tiny)
    return lambda source: ChatTemplate(source, tokenizer)


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def test_neighbours_of_one_role_are_joined_only_if_they_must_be(template, caplog):
    messages = chat(("user", "a"), ("user", "b"))
    assert template(TEMPLATE).render(messages).count("user") == 2 and not caplog.text
    gemma = template(LIKE_GEMMA)
    assert gemma.render(messages) == gemma.render(messages) == gemma.render(chat(("user", "a\n\nb")))
    assert len(caplog.records) == 1 and "they are joined" in caplog.text


@given(st.lists(st.sampled_from(["system", "user", "assistant"]), max_size=6))
def test_an_alternating_template_gets_every_text_once_in_order_and_from_the_right_side(template, roles):
    roles = ["system", "user", *roles, "user"]
    text = template(LIKE_GEMMA).render(chat(*((role, f"#{number}") for number, role in enumerate(roles))))
    turns = re.findall(r"(?s)<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", text)
    said = [(role, content) for role, contents in turns for content in contents.split("\n\n")]
    assert said == [(role.replace("system", "user"), f"#{number}") for number, role in enumerate(roles)]


def test_a_later_system_message_that_the_template_would_drop_is_the_user_s(template):
    dropping = template("{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}")
    assert dropping.render(chat(("user", "a"), ("assistant", "b"), ("system", "c"), ("user", "d"))) == "[a][b][c][d]"


def test_what_cannot_be_repaired_is_refused_in_words_for_any_client(template):
    with pytest.raises(UsageError, match="rejects these messages: not so") as refusal:
        template(LIKE_GEMMA).render(chat(("assistant", "a"), ("user", "b")))
    assert "/" not in str(refusal.value)


def test_a_refusal_names_what_no_repair_removes(template):
    no_system = "{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    with pytest.raises(UsageError, match="not so"):
        template(picky(check=no_system + rejecting("m.role == 'tool'"))).render(
            chat(("system", "a"), ("user", "b"), ("tool", "c"))
        )


def test_a_template_that_demands_a_system_prompt_keeps_it(template):
    demanding = template(picky(check=rejecting("m.role != ['system', 'user'][loop.index0]")))
    text = demanding.render(chat(("system", "a"), ("user", "b"), ("user", "c")))
    assert text == demanding.render(chat(("system", "a"), ("user", "b\n\nc")))


def test_a_joined_message_is_not_put_into_one_speaker_s_mouth(template):
    naming = template(picky(check=rejecting("loop.index > 1"), more="{{ m.name }}"))
    first, second = (message | {"name": "Ann"} for message in chat(("user", "a"), ("user", "b")))
    assert "Ann" in naming.render([first, second])
    assert "Ann" not in naming.render([first | {"name": "Bob"}, second])


def test_a_hopeless_conversation_costs_one_attempt_for_each_repair():
    calls = {"role": "assistant", "tool_calls": [{"name": "f"}, {"name": "g"}]}
    messages = [*chat(("system", "a"), ("user", "b"), ("system", "c")), calls, *chat(("tool", "d"), ("user", "e"))]
    ask = Mock(return_value={"rejected": "no"})
    assert len(best_attempt(check_messages(messages), ask).repairs) == 6 and ask.call_count == 8


def test_calls_that_stay_lost_get_a_notice(template, caplog):
    only_the_last = picky(more="{% if m.tool_calls and loop.revindex < 3 %}{{ m.tool_calls | tojson }}{% endif %}")
    call = [{"role": "assistant", "tool_calls": [{"name": "f"}]}, *chat(("tool", "b"))]
    template(only_the_last).encode(check_messages([*chat(("user", "a")), *call, *call]))
    assert "leaves out tool calls" in caplog.text


@st.composite
def rounds_of_calls(draw):
    """Call n has the argument n and the result `=n`. Results with ids come in any order."""
    messages = chat(("user", "hi"))
    number = 0
    for count in draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)):
        spelling = draw(st.sampled_from([None, "call_0123456789abcdef{}", "{}", "abcdefgh{}", "é-{}-12345"]))
        calls = []
        results = []
        for _ in range(count):
            call_id = spelling and spelling.format(number)
            calls.append({"id": call_id, "function": {"name": "f", "arguments": {"n": number}}})
            results.append({"role": "tool", "content": f"={number}", "tool_call_id": call_id})
            number += 1
        messages.append({"role": "assistant", "tool_calls": calls})
        messages += draw(st.permutations(results)) if spelling else results
        messages += chat(("user", "more")) * draw(st.booleans())
    return check_messages(messages), number


@given(rounds_of_calls(), st.sampled_from([LIKE_LLAMA, LIKE_GPT_OSS]))
def test_each_call_gets_a_turn_of_its_own_and_then_its_result(template, drawn, source):
    messages, count = drawn
    text = template(source).render(messages)
    pairs = re.findall(r'"n": (\d)}}<\|im_end\|>\n<\|im_start\|>tool\n=(\d)', text)
    assert pairs == [(str(number), str(number)) for number in range(count)]


@given(rounds_of_calls(), st.sampled_from([LIKE_GRANITE_3, LIKE_R1]))
def test_unwritten_calls_join_the_text_and_their_results_follow_in_order(template, drawn, source):
    messages, count = drawn
    without_calls = template(source)
    text = decode(without_calls.tokenizer, without_calls.encode(messages))
    assert re.findall(r'"n": (\d)', text) == re.findall(r"=(\d)", text) == list(map(str, range(count)))


@given(rounds_of_calls())
def test_any_id_becomes_nine_characters_alike_in_the_call_and_its_result(template, drawn):
    messages, count = drawn
    nemo = template(LIKE_NEMO)
    text = nemo.render(messages)
    ids = re.findall(r"\(call (.{9})\)", text)
    assert len(set(ids)) == count
    assert sorted(re.findall(r"=(\d)\(result (.{9})\)", text)) == [(str(n), each) for n, each in enumerate(ids)]
    longer = nemo.render(check_messages([*messages, {"role": "assistant", "content": "Done."}]))
    assert longer.startswith(text)


def test_a_client_s_own_fields_reach_only_a_template_that_reads_them(template):
    plain = chat(("user", "hi"), ("assistant", "ho"), ("user", "hm"))
    marked = [message | {"sender": "Ann", "provider_specific_fields": {"a": object()}} for message in plain]
    printing = template(picky(more="{{ m | tojson }}"))
    assert printing.encode(check_messages(marked)) == printing.encode(plain)
    reading = template(picky(more="{{ m.sender }}"))
    assert reading.encode(check_messages(marked)) == template(picky(more="Ann")).encode(plain)


def test_a_flood_of_unknown_fields_costs_few_spelling_checks(monkeypatch):
    monkeypatch.setattr(difflib, "get_close_matches", check := Mock(return_value=[]))
    check_messages([{"role": "user", "content": "a", f"field{number}": 1} for number in range(1000)])
    assert 0 < check.call_count < 100


@pytest.mark.parametrize(
    ("field", "remedy"),
    [
        ({"function_call": {"name": "f"}}, "tool_calls"),
        ({"images": ["..."]}, "only text"),
        ({"prefix": True}, "continue_final_message"),
        ({"toolCalls": [{}]}, "Did you mean tool_calls"),
        ({"tool_calls": [{"function": {}}]}, '"name"'),
    ],
)
def test_a_field_that_would_change_the_reply_is_not_ignored(field, remedy):
    with pytest.raises(UsageError, match=remedy):
        check_messages([{"role": "assistant", "content": "hi"} | field])
