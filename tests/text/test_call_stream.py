"""Calls that are given out as they are written, against the same replies read whole."""

import json
import random

import pytest

import kvchat
from benchmarks.values import Examples
from kvchat import Options, ToolCall
from kvchat.text.call_stream import CallStream
from kvchat.text.calls import FORMS, GEMMA, HARMONY, HERMES, LFM, MISTRAL_LIST, QWEN
from kvchat.text.parsing import Layout, ReplyParser
from tests.scripts import Script
from tests.support import exhaustive
from tests.tool_use import template_for, tool

LONG = 'It\'s a "long" line, with\ta tab, a \\ and a 🦙.\n' * 4
NAMES = frozenset({"write", "write_it_all_down_in_a_file"})


def streamed(form, text, step=1, **more):
    """The deltas before the end, all of them, and the calls."""
    layout = Layout((), call_form=form, tool_names=NAMES, channels=form.channels, **{"enforced_tools": NAMES} | more)
    parser = ReplyParser(layout)
    stream = CallStream(layout, parser)
    early = []
    for start in range(0, len(text), step):
        parser.push(text[start : start + step])
        early += stream.follow()
    calls = list(filter(layout.is_valid, parser.push("", is_last=True).tool_calls))
    return early, early + stream.finish(calls), calls


def joined(deltas):
    calls = {}
    for delta in deltas:
        calls[delta.index] = (delta.name, calls.get(delta.index, ("", ""))[1] + delta.arguments, delta.is_last)
    return list(calls.values())


def written(form, *calls):
    return " " * (form == HARMONY) + form.write(list(map(vars, calls)))


def as_given(calls):
    return [(call.name, json.dumps(call.arguments, ensure_ascii=False), True) for call in calls]


@pytest.mark.parametrize("seeds", [range(6), exhaustive(range(6, 300))], ids=len)
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.sign)
def test_the_pieces_spell_the_calls_and_most_come_early(form, seeds):
    for seed in seeds:
        examples = Examples(seed)
        values = {"one": examples.example(2)[1], "text": LONG, "other": examples.example(0)[1], "n": 1.5e30}
        calls = [ToolCall("write", {}), ToolCall("write_it_all_down_in_a_file", values)]
        calls = calls[1:] if not form.takes_several else calls[::-1] if form.closing else calls
        early, deltas, whole = streamed(form, written(form, *calls), random.Random(seed).randint(1, 4))
        if len(whole) < len(calls) and form == GEMMA:  # it cannot spell every key
            continue
        assert joined(deltas) == as_given(whole) and len(early) > 20


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, r'<tool_call>{"name":"write","arguments":{"a":"' + r"\ud83e\udd99\/\u00e9\\" * 6 + '\t","b":[1E2]}}'),
        (LFM, "[write(a='it's a long text, isn't it, with \\x41\\101 in it', b=True, c={'d': None})]"),
        (QWEN, f"<tool_call>\n<function=write>\n<parameter=a>\n{' ' * 30}true\n</parameter>\n</function>"),
        (QWEN, f"<tool_call>\n<function=write>\n<parameter=a>\n{[*range(20)]} and text\n</parameter>\n</function>"),
    ],
    ids=["escapes", "python", "a constant", "nearly a list"],
)
def test_no_spelling_is_given_out_before_it_is_certain(form, text):
    early, deltas, calls = streamed(form, text)
    assert early and len(calls) == 1 and joined(deltas) == as_given(calls)


@pytest.mark.parametrize("form", [HERMES, MISTRAL_LIST, QWEN, LFM], ids=lambda form: form.sign)
def test_a_call_that_is_cut_short_or_invalid_never_becomes_json(form):
    text = written(form, *[ToolCall("write", {"a": [1, {}], "b": "Oslo"})] * 2)
    cases = [streamed(form, text[:end], step=7) for end in range(len(text))]
    for _, deltas, calls in [*cases, streamed(form, text, is_valid=lambda call: False)]:
        assert joined(deltas)[: len(calls)] == as_given(calls)
        for _, arguments, is_last in joined(deltas)[len(calls) :]:
            assert not is_last
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


def test_a_call_waits_for_its_check_unless_a_grammar_holds_it_to_its_schema(tiny, monkeypatch):
    script = Script(monkeypatch, tiny)
    script.say(written(HERMES, ToolCall("write", {"a": ["x", "y"]})) + "<|im_end|>")
    engine = kvchat.load(tiny, chat_template=template_for("hermes"))
    for schema, is_early in (({"type": "array"}, True), ({"type": "array", "uniqueItems": True}, False)):
        *earlier, last = engine.stream("hi", Options(tools=[tool("write", a=schema)])).deltas()
        assert any(delta.call_deltas for delta in earlier) == is_early
        assert joined(each for delta in (*earlier, last) for each in delta.call_deltas) == as_given(last.tool_calls)
