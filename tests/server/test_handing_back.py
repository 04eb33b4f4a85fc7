"""What clients add to messages, and what they declare in them."""

import json

from kvchat import Options, ToolCall, load
from tests.server.conftest import CHAT, HI, in_this_process
from tests.support import edit_json
from tests.tool_use import LIKE_PHI


def test_a_message_s_own_fields_are_ignored_unless_they_would_change_the_reply(server):
    def ask(**fields):
        messages = [*HI, {"role": "assistant", "content": "ho", **fields}, *HI]
        return server.ask(CHAT, {"messages": messages, "max_tokens": 4, "temperature": 0})

    status, answer = ask(provider_specific_fields={"refusal": None}, sender="Ann", refusal="")
    assert (status, answer["choices"]) == (200, ask()[1]["choices"])
    status, answer = ask(function_call={"name": "f"})
    assert status == 400 and "tool_calls" in answer["error"]["message"]


def test_the_calls_of_tools_that_the_system_message_declares_are_read(parrot):
    model = parrot("<|tool_call|>", '[{"name": "clock", "arguments": {"hour": 3}}]', "<|/tool_call|>")
    edit_json(model / "tokenizer_config.json", chat_template=LIKE_PHI)
    tools = json.dumps([{"name": "clock", "parameters": {"hour": {"type": "int"}}}])
    messages = [{"role": "system", "content": "Help.", "tools": tools}, *HI]
    engine = load(model)
    assert engine.complete(messages, Options(temperature=0)).tool_calls == [ToolCall("clock", {"hour": 3})]
    with in_this_process(engine) as server:
        (choice,) = server.ask(CHAT, {"messages": messages, "temperature": 0})[1]["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "clock", "arguments": '{"hour": 3}'}
