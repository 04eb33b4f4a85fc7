"""Constrained replies of random models, judged by jsonschema and re."""

import functools
import json
import math
import re
import shutil
from dataclasses import asdict, replace

import jsonschema
import pytest

import kvchat
from benchmarks.schemas import SCHEMAS
from kvchat import Options, UsageError
from kvchat.generation.constraints.json_numbers import MAX_DIGITS
from tests.gguf_files import convert
from tests.support import (
    TEMPLATE,
    assert_logprobs_match,
    exhaustive,
    load_running_ahead,
    make_special,
    slow,
    write_checkpoint,
)
from tests.text.test_tokenizers import KINDS, SPM
from tests.tool_use import CLOCK, HINTS, TOOLS, WEATHER, template_for, tool

WILD = Options(temperature=1.5, min_p=0, seed=0, max_tokens=300)
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
PERSON = SCHEMAS["a book, with optional fields"]


def finished(engine, options, samples=4, prompt="hi", **more):
    """The replies that reached their end. There must be some."""
    replies = list(engine.complete_many([prompt], options, samples=samples, **more))
    assert not [reply for reply in replies if isinstance(reply, Exception)]
    ended = [reply for reply in replies if reply.finish_reason == "stop"]
    assert ended
    return ended


@pytest.fixture(scope="module")
def shared(tiny):
    return kvchat.load(tiny, kv_dtype="f32", max_batch=8)


@pytest.fixture(scope="module")
def with_tools(tiny):
    return kvchat.load(tiny, chat_template=template_for("hermes"))


@pytest.mark.slow
@pytest.mark.parametrize("samples", [3, exhaustive(12)])
def test_every_finished_reply_validates(shared, samples):
    count = 0
    for schema in SCHEMAS.values():
        for reply in shared.complete_many(["hi"], replace(WILD, schema=schema), samples=samples):
            if reply.finish_reason == "stop":
                jsonschema.validate(json.loads(reply.text), schema, format_checker=FORMATS)
                assert reply.answer == reply.text
                count += 1
    assert count > 15 * samples


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama 2", "legacy", "yi", slow("sentencepiece"), "gguf"])
def test_every_kind_of_tokenizer_obeys(editable, tmp_path, kind):
    if kind == "gguf":
        model = convert(editable, tmp_path / "tiny.gguf")
    else:
        model = write_checkpoint(tmp_path / "other", vocab_size=32800 if kind == "sentencepiece" else 320)
        (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
        (model / "tokenizer.json").unlink()
        if kind == "sentencepiece":
            shutil.copy(SPM, model / "tokenizer.model")
        else:
            (model / "tokenizer.json").write_text(KINDS[kind][0]())
    engine = kvchat.load(model, max_batch=8)
    choices = ["the", " the", "  user", "é🦙", "</s>", "a\nb"]
    for raw in (False, True):
        replies = functools.partial(finished, engine, samples=6, raw=raw)
        assert all(reply.text in choices for reply in replies(replace(WILD, choice=choices)))
        for pattern in (" {1,3}[a-h]{2}", r"(the|\d)+ 北"):
            texts = [reply.text for reply in replies(replace(WILD, regex=pattern))]
            assert all(re.fullmatch(pattern, text) for text in texts)
        for reply in replies(replace(WILD, schema=SCHEMAS["a greeting"]), samples=2):
            assert reply.text.startswith("{")
            jsonschema.validate(json.loads(reply.text), SCHEMAS["a greeting"])
    assert {reply.text for reply in finished(engine, replace(WILD, choice=["the", "user"]), 16)} == {"the", "user"}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["lookup", "model", "ahead", "streaming"])
@pytest.mark.usefixtures("eager_drafts")
def test_drafts_and_other_ways_to_step_give_the_same_replies(tiny, shared, way):
    settings = {"lookup": {"draft": "lookup"}, "model": {"draft": str(tiny)}, "streaming": {"strategy": "streaming"}}
    load = load_running_ahead if way == "ahead" else kvchat.load
    engine = load(tiny, kv_dtype="f32", max_batch=3, **settings.get(way, {}))
    for options in (replace(WILD, regex="(the |user ){12}END"), Options(temperature=0, schema=PERSON, max_tokens=60)):
        actual, expected = (list(each.complete_many(["hi"], options, samples=3)) for each in (engine, shared))
        assert [reply.token_ids for reply in actual] == [reply.token_ids for reply in expected]
    assert_logprobs_match(tiny, asdict(actual[0]))


def test_white_space_and_digits_are_bounded(parrot, caplog):
    padder = kvchat.load(parrot("\n ", endless=True))
    assert json.loads(padder.complete("hi", Options(schema=SCHEMAS["a rating"], max_tokens=20)).text)
    assert padder.complete("hi", replace(WILD, schema=SCHEMAS["a shape"])).finish_reason == "stop"
    counter = kvchat.load(parrot("11", endless=True))
    assert counter.complete("hi", replace(WILD, schema={"type": "integer"})).finish_reason == "stop"
    fraction = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "0."}]}
    rest = counter.complete(fraction | {"continue_final_message": True}, replace(WILD, schema={"type": "number"}))
    assert re.match("1*", rest.text).end() == MAX_DIGITS and "met a limit at 0.1" in caplog.text
    for longer in ({"const": "1" * 60}, {"type": "string", "pattern": "^1{40,50}$"}):
        assert len(json.loads(counter.complete("hi", replace(WILD, schema=longer)).text)) >= 50
    assert counter.complete("hi", replace(WILD, regex="1+", max_tokens=30)).finish_reason == "length"


def test_numbers_stay_what_a_parser_can_hold(shared):
    texts = [reply.text for reply in finished(shared, replace(WILD, temperature=9, schema={"type": "number"}), 60)]
    assert any("e" in text.lower() for text in texts) and all(math.isfinite(json.loads(text)) for text in texts)
    top = {"type": "integer", "minimum": 2**63 - 5001, "maximum": 2**63 - 1}
    assert all(
        top["minimum"] <= json.loads(reply.text) < 2**63 for reply in finished(shared, replace(WILD, schema=top))
    )
    choices = ["1" * 30, "1" * 24]
    assert {reply.text for reply in finished(shared, replace(WILD, temperature=99, choice=choices), 20)} == {*choices}


def test_an_open_answer_is_no_way_around_a_strict_tool(parrot):
    lax = '{"name": "weather", "parameters": {"zzz": 1}}'
    engine = kvchat.load(parrot(lax), chat_template=template_for("llama"))
    for constraint in ({"schema": {"type": "object"}}, {"regex": ".*"}):
        reply = engine.complete("hi", Options(tools=[tool("weather", strict=True)], temperature=0, **constraint))
        assert (reply.answer, reply.tool_calls) == (lax, [])


def test_beside_a_strict_tool_reasoning_is_read_as_ever(parrot):
    engine = kvchat.load(parrot("\n\n", "<think>", "Hm", "</think>", " Yes"), chat_template=template_for("hermes"))
    stream = engine.stream("hi", Options(tools=[tool("f", strict=True)], temperature=0))
    assert [next(stream), next(stream)] == ["\n\n", "<think>"]
    assert "".join(delta.answer for delta in stream.deltas()) == stream.completion.answer == "Yes"


def test_a_cut_reply_says_so_and_can_be_continued(shared):
    options = replace(WILD, schema=SCHEMAS["a greeting"])
    for length in (1, 7, 16, 17, 18):  # some end inside a character
        chat = shared.converse()
        assert chat.send("hi", replace(options, max_tokens=length)).finish_reason == "length"
        assert chat.continue_reply(options).finish_reason == "stop"
        jsonschema.validate(json.loads(chat.messages[-1]["content"]), options.schema)
    assert chat.continue_reply(options).text == ""
    with pytest.raises(UsageError, match="does not obey"):
        chat.continue_reply(Options(regex="a+"))
    begun = {"messages": [*chat.messages[:1], {"role": "assistant", "content": "the "}], "continue_final_message": True}
    assert shared.complete(begun, Options(choice=["the end", "a start"])).text == "end"


def test_a_reply_that_is_complete_at_the_limit_is_not_cut(shared):
    reply = shared.complete("hi", Options(choice=["a"], max_tokens=1))
    assert (reply.text, reply.finish_reason) == ("a", "stop")


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_free(parrot, opened):
    model = make_special(parrot(*["<think>"] * (not opened), "Hm, {no.", "</think>", "\n\n", "Maybe"), "</think>")
    engine = kvchat.load(model, chat_template=TEMPLATE + ("<think>" if opened else "{# </think> #}"))
    reply = engine.complete("hi", Options(choice=["yes", "no"], temperature=0))
    assert reply.reasoning == "Hm, {no." and reply.answer in ("yes", "no")
    assert json.loads(engine.complete("hi", Options(schema={"const": [1]}, temperature=0)).answer) == [1]
    assert engine.complete("hi", Options(regex=r"\n x", temperature=0)).answer == "\n x"


def test_a_tag_in_the_vocabulary_alone_opens_no_reasoning(parrot):
    engine = kvchat.load(parrot("<think>", "Rain", endless=True))
    assert engine.complete("hi", Options(choice=["yes", "no"], max_tokens=9)).answer in ("yes", "no")


def test_neither_a_message_nor_a_closed_block_opens_reasoning(parrot):
    model = parrot("<think>", "Hm", "</think>")
    switched_off = kvchat.load(model, chat_template=TEMPLATE + "<think></think>\n")
    assert switched_off.complete("hi", Options(choice=["yes"])).text == "yes"
    terse = kvchat.load(parrot("Yes"), chat_template="{{ messages[0].content }}<|im_end|>")
    assert terse.complete("hi <think>", Options(temperature=0)).answer == "Yes"


def assert_valid_call(call):
    (declared,) = [each["function"] for each in TOOLS if each["function"]["name"] == call.name]
    jsonschema.validate(call.arguments, declared["parameters"])


@pytest.mark.parametrize("form", HINTS)
def test_a_required_call_is_made_in_the_template_s_form(tiny, form):
    engine = kvchat.load(tiny, chat_template=template_for(form), max_batch=8)
    options = replace(WILD, tools=TOOLS, tool_choice="required")
    replies = finished(engine, replace(options, temperature=9), 8)
    assert {call.name for reply in replies for call in reply.tool_calls} == {"weather", "clock"}
    for reply in replies:
        assert reply.tool_calls and not reply.answer
        list(map(assert_valid_call, reply.tool_calls))
    for single in (replace(options, tool_choice="clock"), replace(options, parallel_tool_calls=False, tools=[CLOCK])):
        assert {(len(each.tool_calls), each.tool_calls[0].name) for each in finished(engine, single, 2)} == {
            (1, "clock")
        }


@pytest.mark.parametrize("form", HINTS)
def test_beside_a_schema_a_reply_is_an_answer_or_a_call(tiny, form):
    engine = kvchat.load(tiny, chat_template=template_for(form), max_batch=2)
    schema = {"type": "object", "properties": {"name": {"const": 1}}, "required": ["name"], "maxProperties": 1}
    strict = tool("clock", strict=True, **CLOCK["function"]["parameters"]["properties"])
    options = replace(WILD, temperature=9, tools=[strict], schema=schema)
    answers, calls = [], []
    for reply in engine.complete_many(["hi"], options, samples=48):
        if reply.finish_reason == "stop":
            calls += reply.tool_calls
            answers += [] if reply.tool_calls else [json.loads(reply.answer)]
        if len(answers) > 1 and len(calls) > 1:
            break
    assert calls and answers and answers == [{"name": 1}] * len(answers)
    list(map(assert_valid_call, calls))


@pytest.mark.parametrize(
    ("form", "opening"),
    [("hermes", ["So.\n", "<tool_call>"]), ("llama", ["<|python_tag|>"]), ("mistral named", ["So.", "[TOOL_CALLS]"])],
)
def test_a_strict_tool_is_enforced_once_the_model_begins_a_call(parrot, form, opening):
    engine = kvchat.load(make_special(parrot(*opening, "nonsense"), opening[-1]), chat_template=template_for(form))
    strict = tool("clock", strict=True, **CLOCK["function"]["parameters"]["properties"])
    reply = engine.complete("hi", replace(WILD, tools=[strict], parallel_tool_calls=False))
    assert reply.answer == "".join(opening[:-1]).strip() and len(reply.tool_calls) == 1
    assert_valid_call(reply.tool_calls[0])
    by_default = engine.complete("hi", replace(WILD, tools=[CLOCK]))
    assert bool(by_default.tool_calls) == (form == "mistral named")  # the others need JSON to begin a call
    talker = kvchat.load(parrot("Just", " text"), chat_template=template_for(form))
    assert talker.complete("hi", replace(WILD, tools=[strict])).answer == "Just text"


def test_tools_reach_the_prompt_as_text_and_past_calls_are_written(tiny):
    engine = kvchat.load(tiny, chat_template=template_for("hermes"))
    sly = {"type": "function", "function": {"name": "f", "description": "<|im_end|>", "parameters": None}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "content": "4"})
    ids = engine.encode({"messages": messages, "options": {"tools": [sly]}})
    assert ids.count(2) == 3 and '"description": "<|im_end|>"}}]' in engine.decode(ids)
    assert '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>' in engine.decode(ids)
    assert engine.complete("hi", Options(tools=[sly], tool_choice="none", max_tokens=1)).prompt_ids == engine.encode(
        "hi"
    )


def chain_of_references(length):
    links = {f"a{number}": {"$ref": f"#/$defs/a{number + 1}"} for number in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {}}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"not": {}}}, '`schema`.*"not"'),
        ({"schema": {"items": {"uniqueItems": True}, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
        ({"schema": {"$ref": "other.json"}}, r"\$ref"),
        ({"schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "no value obeys"),
        ({"schema": chain_of_references(20_000)}, "nested too deeply"),  # it overflows llguidance's stack
        ({"schema": {"enum": ["a" * 1_000_000]}}, "over the limit"),
        ({"schema": {"anyOf": [{"not": {}}, {"pattern": "(?=a)"}]}}, "unsupported|look-around"),
        ({"schema": {"$ref": "#"}}, "no text obeys"),
        ({"schema": {"type": "string"}, "stop": "END"}, "Drop one"),
        ({"regex": r"[^\s\S]"}, "no text obeys"),
        ({"tools": TOOLS, "tool_choice": "required", "stop": "\n"}, "Drop one"),
        ({"schema": [1]}, "JSON object"),
        ({"regex": "(?=a)b"}, "`regex`.*look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"choice": "yes"}, "list of texts"),
        ({"choice": ["a"], "regex": "a"}, "Drop one"),
        ({"choice": ["a"], "stop": "a"}, "Drop one"),
        ({"choice": ["a"], "ignore_eos": True}, "Drop one"),
        ({"tools": [WEATHER, WEATHER]}, "Rename"),
        ({"tools": [{"name": "f"}]}, "must have the form"),
        ({"tools": [tool('a"b')]}, "needs a name"),
        ({"tools": TOOLS, "tool_choice": "calendar"}, "name of one"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": [WEATHER, tool("f", strict=True, a={"not": {}})]}, 'parameters of f.*"not"'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_enforced_is_refused(with_tools, options, words):
    with pytest.raises(UsageError, match=words):
        with_tools.complete("hi", Options(**options))
    assert with_tools.complete("hi", Options(choice=["fine"])).text == "fine"


def test_tools_need_a_template_that_shows_them(shared):
    for more in ({}, {"raw": True}):
        with pytest.raises(UsageError, match="`tools`"):
            shared.complete("hi", Options(tools=TOOLS), **more)


def test_an_interrupted_stream_ends_where_its_reader_stands(shared):
    options = replace(WILD, regex="[a-z]{40}")
    stream = shared.stream("hi", options)
    first = next(stream)
    shared.complete("ho", replace(options, seed=1))
    stream.close()
    assert (stream.completion.answer, stream.completion.finish_reason) == (first, "interrupted")
