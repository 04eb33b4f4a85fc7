"""Calls whose arguments are no JSON: Qwen3.5's and LFM2's. Templates, Python and jsonschema are the judges."""

import ast
import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import kvchat
from benchmarks.faithfulness import gets_through
from benchmarks.values import Examples
from kvchat import Options, ToolCall, UsageError
from kvchat.text.calls import LFM, QWEN
from kvchat.text.notations import KEYWORDS
from kvchat.text.parsing import Parts, ReplyParser
from kvchat.text.values import Cursor
from tests.support import exhaustive, make_special
from tests.tool_use import CLOCK, LIKE_LFM_2, LIKE_LFM_2_5, LIKE_QWEN_3_5, LIKE_QWEN_3_8, TOOLS, tool

HI = {"role": "user", "content": "hi"}
TEMPLATES = {"qwen3.5": LIKE_QWEN_3_5, "qwen3.8": LIKE_QWEN_3_8, "lfm2.5": LIKE_LFM_2_5}
SEEDS = [range(8), exhaustive(range(8, 300))]
TEXT = {"type": "string"}
THREE = ToolCall("clock", {"hour": 3})


@pytest.fixture(scope="module")
def engines(tiny):
    def load(name, template):
        variables = {"enable_thinking": False} if "qwen" in name else {}
        return kvchat.load(tiny, chat_template=template, template_variables=variables, context=1024)

    return {name: load(name, template) for name, template in TEMPLATES.items()}


def request_of(engine, **options):
    return engine._frontend.request(engine.encode("hi"), Options(**options))


def parsed(engine, text, **options):
    """The same whether it comes at once or a character at a time."""
    layout = request_of(engine, **options).layout
    whole = ReplyParser(layout).push(text, is_last=True)
    parser = ReplyParser(layout)
    parts = [*map(parser.push, text), parser.push("", is_last=True)]
    assert whole == Parts("".join(p.reasoning for p in parts), "".join(p.answer for p in parts), parts[-1].tool_calls)
    return whole


def written(name, *calls):
    """As the template spells them."""
    reply = {"role": "assistant", "content": "", "tool_calls": [{"function": vars(call)} for call in calls]}
    (text,), _ = render_jinja_template([[HI, reply]], chat_template=TEMPLATES[name])
    return re.search(r"<\|?tool_call.*(?=<\|im_end\|>)", text, re.DOTALL)[0]


def generated(seed):
    examples = Examples(seed)
    (first, one), (second, other) = examples.example(2), examples.example(0)
    return tool("a.b", strict=True, one=first, other=second), ToolCall("a.b", {"other": other, "one": one})


@pytest.mark.parametrize("seeds", SEEDS, ids=len)
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.8"])
def test_what_qwen_s_template_writes_gets_through_and_is_written_again(engines, name, seeds, caplog):
    for declared, call in map(generated, seeds):
        caplog.clear()
        text = written(name, call, call)
        options = {"tools": [declared], "tool_choice": "required"}
        assert gets_through(engines[name], text, **options) or "cannot take every" in caplog.text
        calls = parsed(engines[name], text, **options).tool_calls
        jsonschema.validate(calls[0].arguments, declared["function"]["parameters"])
        assert written(name, *calls) == text


@pytest.mark.parametrize("seeds", SEEDS, ids=len)
@pytest.mark.parametrize("spell", [repr, json.dumps])
def test_python_s_and_json_s_literals_get_through_and_are_read(engines, spell, seeds):
    for declared, call in map(generated, seeds):
        arguments = ", ".join(f"{key}={spell(value)}" for key, value in call.arguments.items())
        arguments = re.sub(r"\\(.)", lambda hit: r"\u00" if hit[1] == "x" else hit[0], arguments)
        text = f"<|tool_call_start|>[a.b({arguments})]<|tool_call_end|>"
        assert gets_through(engines["lfm2.5"], text, tools=[declared])
        assert parsed(engines["lfm2.5"], text, tools=[declared]) == Parts("", "", [call])


@pytest.mark.filterwarnings("ignore:.*invalid .*escape")
def test_escapes_mean_what_they_do_in_python():
    draw = random.Random(0)
    pieces = ["a", "é", "1", *map("\\{}".format, [*"\\'\"\nabfnrtvd/0", "12", "x41", "u00e9", "U0001f999"])]
    for quote in "'\"" * 100:
        literal = quote + "".join(draw.choices(pieces, k=4)) + quote
        assert Cursor(literal, 0).value(KEYWORDS.inner) == ast.literal_eval(literal)


def wander(engine, seed, **options):
    """A text of tokens drawn evenly from each mask, but for a liking for what ends a value. None if it does not end."""
    draw = random.Random(seed)
    constraint = request_of(engine, **options).constraint
    tokenizer = engine._frontend.prompter.tokenizer
    liked = ["\n</parameter>\n", "</parameter>\n", "</function>", "3", "null", "\n", "\\", *"\"',)]}"]
    ids, planned = [], []
    while not constraint.is_complete and not tokenizer.eos_ids & {*ids[-1:]}:
        if len(ids) > 900:
            return None
        if not (planned and constraint.allowed[planned[0]]):
            ways = [way for way in map(tokenizer.encode, draw.sample(liked, 3)) if constraint.allowed[way[0]]]
            planned = ways[0] if ways else [int(draw.choice(np.flatnonzero(constraint.allowed.as_bools())))]
        ids.append(planned.pop(0))
        constraint.advance(ids[-1])
    return engine.decode([token for token in ids if token not in tokenizer.eos_ids])


@pytest.mark.parametrize("seeds", SEEDS, ids=len)
@pytest.mark.parametrize("name", ["qwen3.8", "lfm2.5"])
def test_whatever_the_masks_allow_is_read_and_valid(engines, name, seeds):
    finished = 0
    for seed in seeds:
        # In these forms an unnamed key may come twice, and so count twice.
        declared = json.loads(re.sub(r'"minProperties": \d+', '"minProperties": 0', json.dumps(generated(seed)[0])))
        options = {"tools": [declared], "tool_choice": "a.b"}
        for text in filter(None, (wander(engines[name], walk, **options) for walk in range(3))):
            parts = parsed(engines[name], text, **options)
            assert len(parts.tool_calls) == 1 and not parts.answer, text
            jsonschema.validate(parts.tool_calls[0].arguments, declared["function"]["parameters"])
            finished += 1
    assert finished > 2 * len(seeds)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "123", "123"),
        (TEXT, '{"a": 1, "a": "', '{"a": 1, "a": "'),
        (TEXT, '"quoted"', '"quoted"'),
        (TEXT, "\n  a\\n </parameter> </tool_call>\n", "\n  a\\n </parameter> </tool_call>\n"),
        (TEXT, "", ""),
        (TEXT | {"maxLength": 100_000}, "a", "a"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"anyOf": [TEXT, {"type": "integer", "minimum": 5}]}, "3", "3"),
        ({"anyOf": [TEXT, {"type": "integer", "minimum": 5}]}, "7", 7),
        ({"enum": ["1", 12]}, "1", "1"),
        ({"enum": ["1", 12]}, "12", 12),
        ({"type": "integer", "multipleOf": 1031}, "2062", 2062),
        ({}, "[1]", [1]),
        ({}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(engines, schema, text, value):
    text = written("qwen3.8", ToolCall("f", {"a": text}))
    tools = [tool("f", strict=True, a=schema)]
    assert gets_through(engines["qwen3.8"], text, tools=tools)
    (call,) = parsed(engines["qwen3.8"], text, tools=tools).tool_calls
    assert (call.arguments["a"], type(call.arguments["a"])) == (value, type(value))


def test_the_types_of_bare_values_may_depend_on_one_another(engines):
    whole = {"type": "integer"}
    branches = [{"properties": {"a": TEXT, "b": whole}}, {"properties": {"a": whole, "b": {"const": "x"}}}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": branches}}}]
    call = ToolCall("f", {"a": "1", "b": 2})
    assert parsed(engines["qwen3.8"], written("qwen3.8", call), tools=tools).tool_calls == [call]


@pytest.mark.parametrize("value", ["it's", "the dogs' bowls", "'a'", "two\nlines", r"C:\users\d", 'a "b" (c)', ""])
def test_lfm_s_template_escapes_nothing(engines, value):
    calls = [ToolCall("f", {"a": value, "b": [value, {"c": None}]}), THREE]
    tools = [tool("f", strict=True, a=TEXT, b={}), CLOCK]
    assert gets_through(engines["lfm2.5"], written("lfm2.5", *calls), tools=tools)
    assert parsed(engines["lfm2.5"], written("lfm2.5", *calls), tools=tools) == Parts("", "", calls)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_wrong_call_does_not_get_through(engines, name, choice):
    def passes(*calls, **more):
        return gets_through(engines[name], written(name, *calls), tools=TOOLS, tool_choice=choice, **more)

    assert passes(THREE, THREE) and not passes(THREE, THREE, parallel_tool_calls=False)
    for wrong in ({}, {"hour": 24}, {"hour": "three"}, {"hour": 3, "more": 1}):
        assert not passes(ToolCall("clock", wrong))
    assert not passes(ToolCall("calendar", {})) and not passes(ToolCall("weather", {"city": "Copenhagen"}))


def test_what_a_form_cannot_spell_is_refused_if_strict(engines):
    with pytest.raises(UsageError, match="no way to spell 'a b'"):
        request_of(engines["lfm2.5"], tools=[tool("f", strict=True, **{"a b": TEXT})])


@pytest.mark.parametrize(
    ("text", "passes", "expected"),
    [
        ("[clock(hour=3)]", True, Parts("", "", [THREE])),
        ("<think>So</think> [clock(hour=3), clock(hour=3)] Wait.", True, Parts("So", "Wait.", [THREE, THREE])),
        ("<|tool_call_start|>[clock(hour=3)]<|tool_call_end|>Wait.", True, Parts("", "Wait.", [THREE])),
        ("<|tool_call_start|>[\n clock(hour=3,),\n]", False, Parts("", "", [THREE])),
        ("[clock(3)]", False, None),
        ("[clock(hour=3)", False, None),
        ("[clock] is a tool", True, None),
        ("[print(a=1)]", True, None),
        ("Write [clock(hour=3)]", True, None),
        ("<|tool_call_start|> opens calls", True, None),
    ],
)
def test_lfm_may_leave_out_its_markers(engines, text, passes, expected):
    assert parsed(engines["lfm2.5"], text, tools=TOOLS) == (expected or Parts("", text))
    assert gets_through(engines["lfm2.5"], text, tools=TOOLS) == passes


def test_a_call_ends_qwen_s_reasoning_unless_that_is_closed_later(tiny):
    engine = kvchat.load(tiny, chat_template=LIKE_QWEN_3_5)
    call = QWEN.write([vars(THREE)])
    for choice in ("auto", "required"):
        options = {"tools": TOOLS, "tool_choice": choice}
        for text in (f"So <tool_call></tool_call>\n\n{call}", f"So <tool_call></tool_call>\n</think>\n\n{call}"):
            assert parsed(engine, text, **options) == Parts("So <tool_call></tool_call>", "", [THREE])
            assert gets_through(engine, text, **options) and not gets_through(engine, text.replace("3", "x"), **options)
    draft = f"{call}\nOr not.\n</think>\n\nNo."
    assert parsed(engine, draft, tools=TOOLS) == Parts(f"{call}\nOr not.", "No.")
    assert gets_through(engine, draft, tools=TOOLS)


@pytest.mark.parametrize("template", [LIKE_LFM_2, LIKE_LFM_2_5], ids=["ignored", "written"])
def test_lfm_s_calls_go_back_as_the_tokens_that_they_were(parrot, template):
    pieces = [LFM.markers[0], "[clock(hour=3)]", LFM.closers[0]]
    engine = kvchat.load(make_special(parrot(*pieces), *LFM.tags), chat_template=template)
    reply = engine.complete("hi", Options(tools=TOOLS, temperature=0))
    assert (reply.answer, reply.tool_calls) == ("", [THREE])
    result = {"role": "tool", "content": reply.text}
    messages = [HI, {"role": "assistant", "tool_calls": reply.tool_calls}, result]
    ids = engine.encode({"messages": messages, "options": {"tools": TOOLS}})
    assert ids[: len(reply.prompt_ids) + 4] == reply.prompt_ids + reply.token_ids
    assert ids.count(reply.token_ids[0]) == 1


def test_a_control_token_in_a_printed_list_stays_the_same_text(engines):
    call = replace(THREE, arguments={"hour": ["<|im_end|>"]})
    ids = engines["lfm2.5"].encode([HI, {"role": "assistant", "tool_calls": [call]}])
    assert ids.count(2) == 2 and "hour=['<|im_end|>']" in engines["lfm2.5"].decode(ids)


@pytest.mark.parametrize(("name", "inside"), [("qwen3.8", "</function>"), ("lfm2.5", ")]")])
def test_a_stop_string_is_refused_only_if_a_required_call_may_hold_it(engines, name, inside):
    options = {"tools": [CLOCK], "tool_choice": "required"}
    assert request_of(engines[name], stop="Observation", **options)
    with pytest.raises(UsageError, match="cut the constrained reply short"):
        request_of(engines[name], stop=inside, **options)
