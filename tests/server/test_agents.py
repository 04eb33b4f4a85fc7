"""Responses and Messages beside chat completions, through their makers' packages and as agents call them."""

import http.client
import json
import re
import threading
from contextlib import closing, nullcontext

import pytest

import kvchat
from kvchat import Options
from kvchat.server import sending, store
from kvchat.server.job import Job
from tests.scripts import Script
from tests.server.conftest import CHAT, HI, MESSAGES, RESPONSES, in_this_process
from tests.server.protocols import ROUTES, body_for, flat, parts_in, through_helper, validated, values_of
from tests.support import write_checkpoint
from tests.tool_use import LIKE_QWEN_3_8, TOOLS, tool

WRITE = tool("write", path={"type": "string"}, text={"type": "string"})
ARGUMENTS = {"path": "a.txt", "text": 'One "line".\nAnd another, which is longer than the first.'}


def called(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("agent"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def agent(model):
    return kvchat.load(model, chat_template=LIKE_QWEN_3_8, kv_dtype="f32", threads=1)


@pytest.fixture(scope="module")
def served(agent):
    with in_this_process(agent) as server:
        yield server


@pytest.fixture
def say(model, monkeypatch):
    script = Script(monkeypatch, model)
    return lambda text: script.say(f"{text}<|im_end|>")


@pytest.fixture
def prompts(agent, monkeypatch):
    """The text of each request's prompt, as the engine got it."""
    seen = []
    start = Job.start

    def noting(job, engine):
        progress = start(job, engine)
        seen.append(b"".join(engine.spell(token)[0] for token in job.prompt_ids[0]).decode())
        return progress

    monkeypatch.setattr(Job, "start", noting)
    return seen


@pytest.mark.parametrize("path", ROUTES)
def test_reasoning_text_and_calls_are_alike_whole_and_streamed(served, agent, say, path):
    say(f"Hm.\n</think>\n\nI will.\n{called('write', **ARGUMENTS)}\n{called('clock', hour=3)}")
    body = body_for(path, tools=[WRITE, *TOOLS])
    whole, events = validated(served, path, body)
    expected = ("Hm.", "I will.", [("write", ARGUMENTS), ("clock", {"hour": 3})])
    assert parts_in(path, whole) == parts_in(path, through_helper(served, path, body)) == expected
    pieces = list(values_of(events, "arguments" if path == CHAT else "partial_json" if path == MESSAGES else "delta"))
    assert len(pieces) > 20 and json.dumps(ARGUMENTS) in "".join(pieces)
    if path == RESPONSES:
        assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == len(
            agent.encode("Hm.\n</think>", raw=True)
        )
    if path == MESSAGES:
        assert whole["stop_reason"] == events[-2]["delta"]["stop_reason"] == "tool_use"


def test_one_conversation_has_the_same_prompt_and_reply_in_all_three(served, agent, prompts):
    arguments = {"city": "Oslo"}
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    chat = [{"role": "system", "content": "Be brief."}, *HI]
    chat += [
        {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [{"id": "a", "function": function}]}
    ]
    chat += [{"role": "tool", "tool_call_id": "a", "content": "Snow <|im_end|>"}, {"role": "user", "content": "And?"}]
    items = [*HI, {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}]
    items += [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]}]
    items += [{"type": "function_call", "call_id": "a", **function}]
    items += [{"type": "function_call_output", "call_id": "a", "output": "Snow <|im_end|>"}, chat[-1]]
    reply = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "So."}]
    reply += [{"type": "tool_use", "id": "a", "name": "weather", "input": arguments}]
    result = [
        {"type": "tool_result", "tool_use_id": "a", "content": "Snow <|im_end|>"},
        {"type": "text", "text": "And?"},
    ]
    messages = [*HI, {"role": "assistant", "content": reply}, {"role": "user", "content": result}]
    bodies = {
        CHAT: body_for(CHAT, chat, TOOLS) | {"reasoning_effort": "low"},
        RESPONSES: body_for(RESPONSES, items, TOOLS) | {"instructions": "Be brief.", "reasoning": {"effort": "low"}},
        MESSAGES: body_for(MESSAGES, messages, TOOLS) | {"system": "Be brief.", "output_config": {"effort": "low"}},
    }
    answers = {path: served.ask(path, body | {"temperature": 0, "max_tokens": 20})[1] for path, body in bodies.items()}
    prompt = {"messages": chat, "template_variables": {"reasoning_effort": "low"}}
    expected = agent.complete(prompt, Options(temperature=0, max_tokens=20, tools=TOOLS))
    assert len(set(prompts)) == 1 and len(prompts) == 3
    assert [parts_in(*each) for each in answers.items()] == [(expected.reasoning, expected.answer, [])] * 3
    usage = answers[MESSAGES]["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, len(expected.prompt_ids) - 1)
    assert served.ask(f"{MESSAGES}/count_tokens", bodies[MESSAGES])[1] == {"input_tokens": len(expected.prompt_ids)}


@pytest.mark.parametrize("path", ROUTES)
def test_a_call_that_is_cut_short_is_text_and_cannot_be_run(served, say, path):
    say(f"</think>{called('write', **ARGUMENTS)}")
    whole, events = validated(served, path, body_for(path, tools=[WRITE]) | {"max_tokens": 110})
    _, text, calls = parts_in(path, whole)
    assert not calls and text.startswith("<tool_call>") and "One" in text
    assert re.search("length|max_(output_)?tokens", str(events[-2:])) and "a.txt" in str(events)
    assert not [event for event in events if "done" in event.get("type", "") and "function_call" in str(event)]
    whole, events = validated(served, path, body_for(path, tools=[WRITE]) | {"stop": ["another"]})
    assert not parts_in(path, whole)[2] and not list(values_of(events, "call_id")) and "tool_use" not in str(events)


def test_a_call_that_was_cut_short_can_be_sent_back_and_a_result_s_parts_stay_apart(served, prompts):
    function = {"name": "write", "arguments": '{"path": "a'}
    parts = [{"type": "text", "text": text} for text in "12"]
    chat = [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "content": parts},
    ]
    items = [{"type": "function_call", "call_id": "a", **function}, {"type": "function_call_output", "output": parts}]
    for path, history in ((CHAT, chat), (RESPONSES, items)):
        assert served.ask(path, body_for(path, HI + history) | {"max_tokens": 1})[0] == 200
    assert prompts[0] == prompts[1] and called("write") in prompts[0] and "1\n2" in prompts[0]


def test_anthropic_s_tool_runner_goes_on_without_a_thread(served, say):
    import anthropic

    @anthropic.beta_tool
    def clock(hour: int):
        say(f"</think>It is {hour}.")
        return "fine"

    say(f"</think>{called('clock', hour=3)}")
    runner = served.anthropic.beta.messages.tool_runner(model="", max_tokens=200, messages=HI, tools=[clock])
    assert runner.until_done().content[0].text == "It is 3."


def test_prewarming_writes_nothing(served):
    answer = served.ask(RESPONSES, {"input": "hi", "prompt_cache_options": {"prewarm": True}})[1]
    assert (answer["output"], answer["usage"]["output_tokens"]) == ([], 0)


def test_a_message_says_why_it_ended_and_goes_on_from_the_assistant_s_text(served, say, prompts):
    def ask(**more):
        answer = served.ask(MESSAGES, {"messages": HI, "thinking": {"type": "disabled"}, "max_tokens": 99} | more)[1]
        return parts_in(MESSAGES, answer)[1], answer["stop_reason"], answer["stop_sequence"]

    say("1 2 3")
    assert ask() == ("1 2 3", "end_turn", None) and prompts[-1].endswith("</think>\n\n")
    assert ask(stop_sequences=["3", "2"]) == ("1 ", "stop_sequence", "2")
    assert ask(max_tokens=1) == ("1", "max_tokens", None) and ask(max_tokens=0) == ("", "max_tokens", None)
    assert ask(system="q" * 4040, ignore_eos=True)[1] == "model_context_window_exceeded"
    assert ask(messages=[*HI, {"role": "assistant", "content": "0,"}])[0] == "1 2 3" and prompts[-1].endswith("0,")


def test_codex_s_tools_are_flattened_and_its_calls_come_back_in_its_own_terms(served, say, prompts, caplog):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [{"type": "custom", "name": "patch", "format": grammar}, {"type": "web_search"}]
    tools += [{"type": "namespace", "name": "goals", "description": "Of goals.", "tools": [flat(TOOLS[1])]}]
    opening = [{"role": role, "content": role} for role in ("developer", "developer", "user", "user")]
    body = {"input": opening, "tools": tools, "store": False, "include": ["reasoning.encrypted_content"], "novel": 1}
    say(f"</think>{called('patch', input=ARGUMENTS['text'])}\n{called('goals.clock', hour=3)}")
    whole, events = validated(served, RESPONSES, body | {"text": {"verbosity": "low"}, "client_metadata": {}})
    patch, clock = (event["item"] for event in events if event["type"] == "response.output_item.done")
    pieces = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert len(pieces) > 9 and "".join(pieces) == patch["input"] == whole["output"][0]["input"] == ARGUMENTS["text"]
    assert (clock["namespace"], clock["name"], clock["arguments"]) == ("goals", "clock", '{"hour": 3}')
    assert "start: PATCH" in prompts[0] and "Of goals." in prompts[0] and "web_search" not in prompts[0]
    assert [caplog.text.count(word) for word in ("web_search", "novel", "not enforced")] == [1] * 3
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "ok"} for call in (patch, clock)
    ]
    served.ask(RESPONSES, body | {"input": [*opening, patch, clock, *results]})
    assert f"{called('patch', input=ARGUMENTS['text'])}\n{called('goals.clock', hour=3)}" in prompts[-1]


def test_claude_code_s_conversations_begin_alike(served, prompts):
    for stamp, question, environment in (("a", "One?", "Linux."), ("b", "Two?", [{"type": "text", "text": "Linux."}])):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {stamp};", "Help.")]
        body = {"system": system, "thinking": {"type": "adaptive"}, "max_tokens": 1, "metadata": {"user_id": "a"}}
        body["messages"] = [{"role": "user", "content": question}, {"role": "system", "content": environment}]
        body["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        assert served.ask(f"{MESSAGES}?beta=true", body)[0] == 200
    assert prompts[0].replace("One?", "Two?") == prompts[1] and "Help.\n\nLinux." in prompts[0]


def test_stored_items_go_on_under_their_key_until_they_are_pushed_out(agent, say, prompts, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 8000)
    say("Hm.</think>Yes.")
    with in_this_process(agent, keys=(b"ann", b"bob")) as server:

        def ask(key, **body):
            return server.ask(RESPONSES, {"input": "And?"} | body, {"x-api-key": key})[1]

        first = ask("ann", input="hi", instructions="Only now.")
        references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
        then = {"role": "user", "content": "And?"}
        ways = [{"previous_response_id": first["id"]}, {"input": [*HI, *references, then]}]
        for way in (*ways, {"input": [*HI, *first["output"], then]}):
            ask("ann", **way)
        assert len(set(prompts[1:4])) == 1 and "Yes." in prompts[1] and "Only now." not in prompts[1]
        assert all("not found" in ask("bob", **way)["error"]["message"] for way in ways)
        assert "error" in ask("ann", previous_response_id=ask("ann", store=False)["id"])
        for key, is_kept in (("bob", True), ("ann", False)):
            for _ in range(8):
                ask(key)
            assert bool(ask("ann", **ways[0]).get("output")) == is_kept
        assert 6000 < server.ask("/cache", headers={"x-api-key": "ann"})[1]["stored"] <= 8000


def test_an_overflow_is_worded_for_each_client_unless_it_may_truncate(served, prompts):
    turns = [{"role": role, "content": f"{place}" + "q" * 900} for place, role in enumerate(["user", "assistant"] * 3)]
    errors = {path: served.ask(path, body_for(path, [*turns, *HI]))[1]["error"] for path in ROUTES}
    assert errors[CHAT]["code"] == errors[RESPONSES]["code"] == "context_length_exceeded"
    assert "maximum context length is 4096 tokens" in errors[CHAT]["message"]
    assert re.match(r"prompt is too long: 5\d{3} tokens > 4095 maximum", errors[MESSAGES]["message"])
    served.ask(RESPONSES, {"input": [*turns, *HI], "instructions": "Stay.", "truncation": "auto", "max_tokens": 1})
    assert re.findall(r"Stay|\dq", prompts[0]) == ["Stay", "2q", "3q", "4q", "5q"]


IMAGE = {"type": "image", "source": {}}
SEARCH = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}


@pytest.mark.parametrize(
    ("path", "change", "word"),
    [
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "web_search_call"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "input[].call_id is missing"),
        (RESPONSES, SEARCH | {"tool_choice": {"type": "web_search"}}, "web_search"),
        (RESPONSES, SEARCH | {"tool_choice": "required"}, "web_search"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools", "mode": "required", **SEARCH}}, "web_search"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "a" * 129}]}, "tools[].name has more than 128"),
        (RESPONSES, {"input": [{"type": "\ud800"}]}, "ud800"),
        (RESPONSES, {"reasoning": {"efort": "low"}}, "Did you mean effort?"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "a"}, "previous_response_id"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"temprature": 0}, "Did you mean temperature?"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"if": {}}}}}, "text.format"),
        (MESSAGES, {"messages": [{"role": "user", "content": [IMAGE]}]}, "'image'"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "thinking"}]}]}, "role is user"),
        (MESSAGES, SEARCH | {"tool_choice": {"type": "tool", "name": "web_search"}}, "web_search"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"stop_sequences": [1]}, "stop_sequences"),
        (MESSAGES, {"n": 2}, "n is not supported"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_honoured_is_named_in_the_protocol_s_form(served, path, change, word):
    status, answer = served.ask(path, body_for(path) | {"stream": True} | change)
    assert status == 400 and word in answer["error"]["message"]
    assert answer.keys() == ({"type", "error"} if path == MESSAGES else {"error"})


@pytest.fixture
def held(agent, monkeypatch):
    """Until it is set, a prefill goes on and on."""
    monkeypatch.setattr(sending, "PING_S", 0.01)
    monkeypatch.setattr(sending, "PATIENCE_S", 0.01)
    released = threading.Event()
    advance = agent.advance
    monkeypatch.setattr(agent, "advance", lambda streams: released.wait(0.01) and advance(streams))
    yield released
    released.set()


@pytest.mark.parametrize(("path", "ping"), [(CHAT, "ping"), (RESPONSES, "in_progress"), (MESSAGES, "'ping'")])
def test_a_client_is_kept_waiting_and_told_of_a_late_failure(served, held, path, ping, monkeypatch):
    events = served.events(path, body_for(path))
    assert all(ping in str(event) for event in [next(events) for _ in range(6)][2:])
    monkeypatch.setattr("kvchat.generation.request.Request.accept", lambda request, *_: request.fail_on_nan())
    held.set()
    *_, last = events
    assert "NaN" in str(last) and last.get("type") == {RESPONSES: "response.failed", MESSAGES: "error"}.get(path)


@pytest.mark.parametrize("fails", [False, True])
def test_a_whole_answer_is_awaited_with_white_space_and_a_failure_breaks_it_off(served, held, fails, monkeypatch):
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=60)) as connection:
        connection.request("POST", MESSAGES, json.dumps({"messages": HI, "max_tokens": 1}))
        response = connection.getresponse()
        assert response.read(3) == b"   "
        if fails:
            monkeypatch.setattr("kvchat.generation.request.Request.accept", lambda request, *_: request.fail_on_nan())
        held.set()
        with pytest.raises(http.client.IncompleteRead) if fails else nullcontext():
            assert json.loads(response.read())["usage"]["output_tokens"] == 1
