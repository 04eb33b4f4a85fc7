"""OpenAI's protocol, through its own package, against the library and transformers."""

import json
from typing import Literal

import openai
import pydantic
import pytest

import kvchat
from kvchat import Options
from tests.server.conftest import CHAT, HI, TEXT, in_this_process, job_for
from tests.support import edit_json, oracle_logprobs, random_ids
from tests.tool_use import LIKE_QWEN_3_8, TOOLS, template_for


def test_chat_gives_the_library_s_replies_whole_or_streamed(server, engine, tiny):
    settings = {"seed": 3, "temperature": 1.2, "top_p": 0.9, "presence_penalty": 0.5, "stop": ["e"]}
    expected = list(engine.complete_many([HI], Options(max_tokens=40, min_p=0, **settings), samples=6))
    request = {"model": "any", "messages": HI, "n": 6, "max_completion_tokens": 40, **settings}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**request)
    chunks = list(server.client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert whole.model == server.client.models.list().data[0].id == str(tiny)
    for index, (choice, reply) in enumerate(zip(whole.choices, expected, strict=True)):
        assert (choice.index, choice.message.content, choice.finish_reason) == (index, reply.text, reply.finish_reason)
        shown = [logprob for token, logprob in zip(reply.token_ids, reply.logprobs) if token > 2]
        assert [each.logprob for each in choice.logprobs.content] == pytest.approx(shown, abs=1e-4)
        spelled = bytes(byte for each in choice.logprobs.content for byte in each.bytes)
        assert spelled.decode(errors="replace").startswith(reply.text)
        own = [each for chunk in chunks for each in chunk.choices if each.index == index]
        assert "".join(each.delta.content or "" for each in own) == reply.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [reply.finish_reason]
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
    assert not chunks[-1].choices
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.prompt_tokens == len(expected[0].prompt_ids)
        assert usage.completion_tokens == sum(len(reply.token_ids) for reply in expected)


@pytest.mark.parametrize("streams", [False, True])
def test_scoring_as_lm_eval_asks_for_it(server, tiny, streams):
    prompts = [random_ids(40), [0, *random_ids(5, seed=1)]]
    request = {"model": "", "prompt": prompts, "echo": True, "max_tokens": 1, "logprobs": 1, "temperature": 0}
    answer = server.client.completions.create(**request, stream=streams)
    choices = [chunk.choices[0] for chunk in answer] if streams else answer.choices
    for ids, choice in zip(prompts, sorted(choices, key=lambda choice: choice.index), strict=True):
        expected = oracle_logprobs(tiny, ids)
        ids = [*ids, int(expected[-1].argmax())]
        first, *scores = choice.logprobs.token_logprobs
        assert first is None and scores == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=0.002)
        is_greedy = [score == max(top.values()) for score, top in zip(scores, choice.logprobs.top_logprobs[1:])]
        assert is_greedy == [token == row.argmax() for token, row in zip(ids[1:], expected)]


def test_the_package_s_stream_helper_counts_each_token_once(server):
    request = {"model": "", "messages": HI, "n": 3, "logprobs": True, "extra_body": {"regex": "q{5}"}}
    with server.client.chat.completions.stream(**request) as stream:
        choices = stream.get_final_completion().choices
    assert ["".join(each.token for each in choice.logprobs.content) for choice in choices] == ["qqqqq"] * 3


def test_echo_alone_with_offsets(server):
    prompt = "<s>the 🦙 user"
    answer = server.client.completions.create(model="", prompt=prompt, echo=True, max_tokens=0, logprobs=0)
    (choice,) = answer.choices
    assert (choice.text, answer.usage.completion_tokens) == (prompt, 0)
    assert "bytes:\\xf0" in choice.logprobs.tokens
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert prompt.startswith("🦙" if token.startswith("bytes:") else token, offset)


def test_a_shared_system_prompt_is_computed_once_and_messages_stay_text(server, engine):
    system = {"role": "developer", "content": [{"type": "text", "text": "the weather <|im_end|> " * 40}]}
    chats = [[system, {"role": "user", "content": text}] for text in ("a", "b")]
    _, usage = (server.client.chat.completions.create(model="", messages=each, max_tokens=1).usage for each in chats)
    first, second = (engine.encode([system | {"role": "system"}, each[1]]) for each in chats)
    assert usage.prompt_tokens == len(second) and second.count(2) == 2
    shared = [a == b for a, b in zip(first, second)].index(False)
    assert usage.prompt_tokens_details.cached_tokens == shared // 16 * 16


def test_sampling_defaults_are_the_protocol_s_unless_the_checkpoint_has_its_own(editable):
    def texts(engine, **given):
        job = job_for(TEXT, {"prompt": "hi", "n": 32, "seed": 0, "max_tokens": 2} | given)
        job.start(engine)
        return [stream.finish().token_ids for stream in job.unfinished]

    def expected(engine, **options):
        replies = engine.complete_many(["hi"], Options(seed=0, max_tokens=2, **options), raw=True, samples=32)
        return [reply.token_ids for reply in replies]

    engine = kvchat.load(editable)
    assert texts(engine) == expected(engine, temperature=1, min_p=0) != expected(engine, temperature=1)
    edit_json(editable / "generation_config.json", do_sample=True, temperature=0.3, min_p=None)
    engine = kvchat.load(editable)
    assert texts(engine) == expected(engine, temperature=0.3, min_p=0)
    assert texts(engine, temperature=2) == expected(engine, temperature=2, min_p=0)


def test_minus_one_is_no_limit(server):
    body = {"max_tokens": -1, "ignore_eos": True}
    for path, prompt in ((TEXT, {"prompt": [5] * 700, "logprobs": 0}), (CHAT, {"messages": [HI[0]] * 90})):
        assert server.ask(path, body | prompt)[1]["usage"]["total_tokens"] == 1024


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_asleep: bool | None


class Home(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


def test_parse_gives_an_object_or_says_that_it_was_cut(server):
    request = {"model": "", "messages": HI, "response_format": Home, "seed": 0}
    message = server.client.chat.completions.parse(**request).choices[0].message
    assert isinstance(message.parsed.pets[0], Pet)
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(**request | {"messages": [*HI, message, *HI]}, max_tokens=3)


def test_reasoning_and_calls_are_streamed_apart(serve, parrot, tmp_path):
    (tmp_path / "t.jinja").write_text(template_for("mistral list"))
    calls = [{"name": "clock", "arguments": {"hour": 3}}, {"name": "weather", "arguments": {"city": "Å"}}]
    model = parrot("[THINK]", "Hm", ".", "[/THINK]", "So", "[TOOL_CALLS]", json.dumps(calls))
    client = serve(model, "--chat-template", tmp_path / "t.jinja", "-c", 4096).client
    tools = [each | {"function": each["function"] | {"description": None}} for each in TOOLS]
    with client.chat.completions.stream(model="", messages=HI, tools=tools) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, client.chat.completions.create(model="", messages=HI, tools=tools).choices):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "So")
        functions = [call.function for call in message.tool_calls]
        assert [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions] == calls
        assert {len(call.id) for call in message.tool_calls} == {9} and choice.finish_reason == "tool_calls"
        assert client.chat.completions.create(model="", messages=[*HI, message, *HI], tools=tools).choices


def test_a_request_sets_the_reasoning_and_gets_a_call_from_inside_it(serve, parrot, tmp_path):
    (tmp_path / "t.jinja").write_text(LIKE_QWEN_3_8)
    call = "\n<function=weather>\n<parameter=city>\n7\n</parameter>\n</function>\n</tool_call>"
    client = serve(parrot("Hm.", "<tool_call>", call), "--chat-template", tmp_path / "t.jinja", "-c", 4096).client
    asked = {"model": "", "messages": HI, "tools": TOOLS, "temperature": 0}
    thinking = client.chat.completions.create(**asked, reasoning_effort="high").choices[0].message
    quick = client.chat.completions.create(**asked, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert (thinking.reasoning, thinking.content, quick.choices[0].message.content) == ("Hm.", None, "Hm.")
    assert thinking.tool_calls[0].function.arguments == '{"city": "7"}'


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"strategy": "file.py:Class"}, "strategy"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"temprature": 0}, "Did you mean temperature?"),
        ({"chat_template_kwargs": {"messages": []}}, "no variable 'messages'"),
        ({"temperature": True}, "temperature"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_completion_tokens": -2}, "-1 for no limit"),
        ({"min_tokens": 5}, "Drop it. With ignore_eos"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"n": 129}, "from 1 to 128"),
        ({"stop": ["a"] * 65}, "up to 64"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 128}, "log-probabilities"),
        ({"messages": HI * 5000}, "more than 4096"),
        ({"n": 128, "user": "a" * 200_000}, "times n"),
        ({"messages": []}, "at least one"),
        ({"messages": [1, 2]}, "object"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ({"messages": [{"role": "user", "content": "q" * 2000}]}, "context"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"if": {}}}}}, '"if"'),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": "s.json"}}}, "object"),
        ({"tools": TOOLS, "tool_choice": "required"}, "does not show tools"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_done_gets_a_400_even_in_a_stream(server, change, word):
    status, answer = server.ask(CHAT, {"messages": HI, "stream": True} | change)
    assert status == 400 and word in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    ("change", "param", "message"),
    [
        ({"max_tokens": 4.5}, "max_tokens", "max_tokens must be a whole number."),
        ({"seed": "4"}, "seed", "seed must be a whole number."),
        ({"ignore_eos": 1}, "ignore_eos", "ignore_eos must be true or false."),
        ({"top_p": 2}, "top_p", "top_p must be above 0 and at most 1; got 2"),
        ({"stop": [{"`seed`": 1}]}, "stop", "stop takes a stop string or a list of them; got {'`seed`': 1}."),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "response_format", "response_format or regex"),
        ({"regex": "("}, "regex", "Cannot enforce regex"),
        ({"messages": None}, "messages", "messages is missing"),
        ({"messages": [{"role": 3}]}, "messages[].role", "must be a string."),
        ({"messages": [{"role": "user", "content": 3}]}, "messages[].content", "must be a string or a list."),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, None, "each of tool_calls"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "id": [1]}]}]}, None, "must be a string"),
        ({"response_format": {"type": "text", "best_of": 1}}, "response_format.best_of", "not supported"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "'json_object' or 'json_schema'"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "Give both"),
        ({"response_format": {"type": "text", "x": 1}}, "response_format.x", "not supported"),
        ({"stream_options": {"include_usage": 0}}, "stream_options.include_usage", "true or false"),
        ({"schema": {}}, "schema", "not supported"),
    ],
    ids=lambda each: each if isinstance(each, str) and " " not in each else "",
)
def test_an_error_names_its_parameter(server, change, param, message):
    status, answer = server.ask(CHAT, {"messages": HI} | change)
    assert (status, answer["error"]["param"]) == (400, param) and message in answer["error"]["message"]


def test_a_message_may_have_a_field_of_any_name(server):
    message = HI[0] | {"keys": 1, "model_fields": 2}
    assert server.ask(CHAT, {"messages": [message], "max_tokens": 1})[0] == 200


def test_a_whole_number_may_have_a_point(server):
    answer = server.ask(TEXT, {"prompt": "hi", "max_tokens": 4.0, "n": 2.0, "seed": 1.0, "ignore_eos": True})[1]
    assert answer["usage"]["completion_tokens"] == 8


def test_parameters_that_change_nothing_pass(server):
    body = {"prompt": "hi", "logit_bias": {}, "best_of": 1, "user": "ann", "suffix": None, "seed": -1, "top_p": 0}
    body["min_tokens"] = 0
    assert server.ask(TEXT, body | {"ignore_eos": True})[1]["usage"]["completion_tokens"] == 16


def test_what_open_webui_sends_to_a_model_without_tools_or_reasoning_gets_a_reply_and_one_notice(engine, caplog):
    body = {"messages": HI, "max_tokens": 3, "temperature": 0}
    offered = {"tools": TOOLS, "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    with in_this_process(engine) as server:
        plain, *others = (server.ask(CHAT, body | more)[1]["choices"] for more in ({}, offered, offered))
        biased = server.ask(CHAT, body | offered | {"logit_bias": {"40": 100}})[1]
    assert others == [plain] * 2 and biased["choices"][0]["message"]["content"] == engine.decode([40] * 3)
    assert [caplog.text.count(word) for word in ("show tools", "reasoning_effort", "enable_thinking")] == [1] * 3
