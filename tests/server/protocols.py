"""One request in each of the three protocols, and its answer as their makers' packages see it."""

import json
from functools import cache

import openai
import pydantic

from tests.server.conftest import CHAT, HI, MESSAGES, RESPONSES

ROUTES = (CHAT, RESPONSES, MESSAGES)


def flat(declared):
    return {"type": "function", **declared["function"], "strict": False}


def anthropic_s(declared):
    return {"name": declared["function"]["name"], "input_schema": declared["function"]["parameters"]}


def body_for(path, messages=HI, tools=()):
    form = {CHAT: dict, RESPONSES: flat, MESSAGES: anthropic_s}[path]
    return {"input" if path == RESPONSES else "messages": messages, "tools": list(map(form, tools))}


@cache
def adapter(path, is_event):
    import anthropic

    whole, event = {
        CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
        RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
        MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    }[path]
    return pydantic.TypeAdapter(event if is_event else whole)


def validated(server, path, body):
    """The whole answer and the events. The packages themselves build their objects without a check."""
    status, whole = server.ask(path, body)
    assert status == 200, whole
    events = [event for event in server.events(path, body) if event not in ("ping", {"type": "ping"})]
    adapter(path, False).validate_python(whole)
    for event in events:
        adapter(path, True).validate_python(event)
    assert path != RESPONSES or [event["sequence_number"] for event in events] == list(range(len(events)))
    return whole, events


def parts_in(path, answer):
    """Reasoning, text and calls."""
    if path == CHAT:
        message = answer["choices"][0]["message"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
        return message.get("reasoning", ""), message["content"] or "", [(name, json.loads(it)) for name, it in calls]
    blocks = answer["output" if path == RESPONSES else "content"]
    parts = [part for block in blocks for part in block.get("content") or [block]]
    return (
        "".join(
            part.get("thinking") or part["text"] for part in parts if part["type"] in ("thinking", "reasoning_text")
        ),
        "".join(part["text"] for part in parts if part["type"] in ("text", "output_text")),
        [
            (part["name"], part["input"] if "input" in part else json.loads(part["arguments"]))
            for part in parts
            if "name" in part
        ],
    )


def values_of(value, key):
    for name, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, dict | list):
            yield from values_of(each, key)
        elif name == key:
            yield each


def through_helper(server, path, body):
    if path == MESSAGES:
        with server.anthropic.messages.stream(model="", **{"max_tokens": 999} | body) as stream:
            return stream.get_final_message().model_dump(warnings=False)
    with (server.client.chat.completions if path == CHAT else server.client.responses).stream(
        model="", **body
    ) as stream:
        return (stream.get_final_completion() if path == CHAT else stream.get_final_response()).model_dump(
            warnings=False
        )
