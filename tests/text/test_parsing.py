"""Reasoning, answers and tool calls, from replies as models write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.text.calls import (
    FORMS,
    GEMMA,
    GRANITE,
    HARMONY,
    HERMES,
    LFM,
    LLAMA,
    MISTRAL_LIST,
    MISTRAL_NAMED,
    PHI,
    QWEN,
    UNKNOWN,
    ToolCall,
    form_of,
)
from kvchat.text.parsing import Layout, Parts, ReplyParser
from tests.tool_use import template_for

OSLO = ToolCall("weather", {"city": "Oslo"})
NOON = ToolCall("clock", {})
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'


def parse(pieces, form=None, **layout):
    parser = ReplyParser(Layout(call_form=form, tool_names=frozenset({"weather", "clock"}), **layout))
    parts = [*map(parser.push, pieces), parser.push("", is_last=True)]
    return Parts("".join(p.reasoning for p in parts), "".join(p.answer for p in parts), parts[-1].tool_calls)


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (None, " plain \n", Parts("", " plain \n")),
        (None, "\n<think>\nhm, </ ok\n</think>\n\nYes.\n", Parts("hm, </ ok", "Yes.\n")),
        (None, "[THINK]hm[/THINK]Yes", Parts("hm", "Yes")),
        (None, "<think>\n\n</think>\n\nYes", Parts("", "Yes")),
        (None, "<think>cut </thi", Parts("cut </thi", "")),
        (None, "<thi", Parts("", "<thi")),
        (None, "Write <think>so</think>.", Parts("", "Write <think>so</think>.")),
        (None, TAGGED, Parts("", TAGGED)),
        (HERMES, f"<think>{TAGGED}</think>\nLet me see.\n{TAGGED}", Parts(TAGGED, "Let me see.", [OSLO])),
        (HERMES, f'{TAGGED}\n<tool_call>{{"name": "clock"}}', Parts("", "", [OSLO, NOON])),
        (HERMES, '<tool_call>{"name": "clock", "arguments": "{}"}</tool_call>', Parts("", "", [NOON])),
        (
            HERMES,
            TAGGED.replace("Oslo", "</tool_call>"),
            Parts("", "", [ToolCall("weather", {"city": "</tool_call>"})]),
        ),
        (HERMES, TAGGED.replace("Oslo", "a\tb\nc"), Parts("", "", [ToolCall("weather", {"city": "a\tb\nc"})])),
        (GRANITE, f'<|tool_call|>[\n {BARE},\n {{"arguments": {{}}, "name": "clock"}}]', Parts("", "", [OSLO, NOON])),
        (GRANITE, f"<tool_call>[{BARE}]", Parts("", "", [OSLO])),
        (PHI, f"So.<|tool_call|>[{BARE}]<|/tool_call|>", Parts("", "So.", [OSLO])),
        (HERMES, BARE, Parts("", BARE)),
        (HERMES, '<tool_call>{"name": "calendar"}', Parts("", '<tool_call>{"name": "calendar"}')),
        (HERMES, TAGGED + '\n{"name": "clock"}', Parts("", '{"name": "clock"}', [OSLO])),
        (LLAMA, '{"name": "weather"}', Parts("", '{"name": "weather"}')),
        (LLAMA, BARE, Parts("", "", [OSLO])),
        (LLAMA, f'<|python_tag|>{BARE}; {{"name": "clock", "parameters": {{}}}}', Parts("", "", [OSLO, NOON])),
        (LLAMA, '{"name": "Ann"}', Parts("", '{"name": "Ann"}')),
        (LLAMA, '{"name": "weather", "age": 3}', Parts("", '{"name": "weather", "age": 3}')),
        (MISTRAL_LIST, f'[TOOL_CALLS] [{BARE}, {{"name": "clock", "id": "a"}}]', Parts("", "", [OSLO, NOON])),
        (MISTRAL_NAMED, "[TOOL_CALLS]clock[CALL_ID]abcdef123[ARGS]{}", Parts("", "", [NOON])),
        (
            MISTRAL_NAMED,
            'So.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]clock[ARGS]{}',
            Parts("", "So.", [OSLO, NOON]),
        ),
        (UNKNOWN, f"{TAGGED}[TOOL_CALLS]clock[ARGS]{{}}", Parts("", "", [OSLO, NOON])),
    ],
)
def test_a_reply_is_split(form, text, expected):
    assert parse([text], form) == parse(text, form) == expected


@pytest.mark.parametrize(
    "body",
    ['{"name": "weather", "argu', '{"name": 3}', "[]", '{"name": "clock", "arguments": {"x": NaN}}', "[" * 5000],
    ids=lambda body: body[:12],
)
def test_a_malformed_call_stays_in_the_answer(body):
    assert parse([f"So <tool_call>{body} "], HERMES) == Parts("", f"So <tool_call>{body} ")


def test_what_is_in_the_prompt_counts_but_is_not_repeated():
    assert parse(["\nhm</think>Yes"], before="<think>") == Parts("hm", "Yes")
    assert parse(["more</think>Yes"], before="<think>some ") == Parts("more", "Yes")
    assert parse([" <think>"], before="It is") == Parts("", " <think>")
    assert parse([TAGGED[20:]], HERMES, before=TAGGED[:20]) == Parts("", "", [OSLO])
    assert parse([" now"], HERMES, before=f"{TAGGED} Done") == Parts("", " now")


def test_a_constrained_answer_holds_no_call():
    assert parse([f"a {TAGGED}"], HERMES, is_exact=True) == Parts("", f"a {TAGGED}")


def test_the_answer_is_not_held_back():
    parser = ReplyParser(Layout(call_form=HERMES))
    assert [parser.push(text).answer for text in ("It", " is <", "3 ", "<tool")] == ["It", " is", " <3", ""]


FRAGMENTS = ["<think>", "</think>", "<", "th", " ", "\n", "a", "{", TAGGED, BARE, "<tool_call>", "[TOOL_CALLS]", ";"]
FRAGMENTS += ["<|tool_call|>", "<|/tool_call|>"]


@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=8),
    st.sampled_from([None, *FORMS, UNKNOWN]),
    st.booleans(),
)
def test_the_pieces_do_not_matter_and_plain_text_is_kept(pieces, form, is_exact):
    text = "".join(pieces)
    whole = parse([text], form, is_exact=is_exact)
    assert parse(pieces, form, is_exact=is_exact) == parse(text, form, is_exact=is_exact) == whole
    assert whole.answer == text or whole.tool_calls or text.lstrip().startswith("<think>")


def test_the_template_tells_the_form():
    forms = {"hermes": HERMES, "llama": LLAMA, "mistral list": MISTRAL_LIST, "mistral named": MISTRAL_NAMED}
    forms |= {"granite": GRANITE, "phi": PHI, "qwen": QWEN, "lfm": LFM, "gemma": GEMMA, "harmony": HARMONY}
    assert {name: form_of(template_for(name)) for name in forms} == forms
    assert form_of("<function=") == form_of("{{ tools }}") == UNKNOWN
