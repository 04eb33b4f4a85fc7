"""The SDKs and pydantic-ai, on a real model."""

import json

import pydantic
import pytest

import kvchat
from tests.models.test_published import GRANITE
from tests.server.conftest import CHAT, MESSAGES, RESPONSES, in_this_process
from tests.server.protocols import ROUTES, body_for, parts_in, through_helper, validated
from tests.tool_use import TOOLS


class Capital(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def granite():
    with in_this_process(kvchat.load(GRANITE, context=1024, threads=1)) as server:
        yield server


@pytest.mark.slow
def test_granite_writes_text_obeys_a_schema_calls_a_tool_and_reads_its_result(granite):
    def alike(path, body):
        options = {"temperature": 0, "max_tokens": 60}
        whole, _ = validated(granite, path, body | options)
        assert parts_in(path, whole) == parts_in(path, through_helper(granite, path, body | {"extra_body": options}))
        return whole

    question = [{"role": "user", "content": "What is the capital of France?"}]
    greedy = {"model": "", "extra_body": {"temperature": 0}}
    chat = granite.client.chat.completions.parse(messages=question, response_format=Capital, **greedy)
    with granite.client.responses.stream(input=question, text_format=Capital, **greedy) as stream:
        response = stream.get_final_response()
    with granite.anthropic.messages.stream(messages=question, output_format=Capital, max_tokens=60, **greedy) as stream:
        message = stream.get_final_message()
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output == Capital(city="Paris")

    schema = {"schema": Capital.model_json_schema() | {"additionalProperties": False}}  # as the SDKs send it
    formats = {
        CHAT: {"response_format": {"type": "json_schema", "json_schema": {"name": "capital", **schema}}},
        RESPONSES: {"text": {"format": {"type": "json_schema", "name": "capital", **schema}}},
        MESSAGES: {"output_config": {"format": {"type": "json_schema", **schema}}},
    }
    for path, wanted in formats.items():
        assert json.loads(parts_in(path, alike(path, body_for(path, question) | wanted))[1]) == {"city": "Paris"}

    texts = set()
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    for path in ROUTES:
        answer = alike(path, body_for(path, question, TOOLS))
        assert parts_in(path, answer) == ("", "", [("weather", {"city": "Oslo"})])
        texts.add(parts_in(path, alike(path, body_for(path, question + with_result(path, answer), TOOLS)))[1])
    assert len(texts) == 1 and "17" in texts.pop()


def with_result(path, answer, result="17 degrees and snow"):
    if path == CHAT:
        reply = answer["choices"][0]["message"]
        return [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": result}]
    if path == RESPONSES:
        (call,) = answer["output"]
        return [call, {"type": "function_call_output", "call_id": call["call_id"], "output": result}]
    block = {"type": "tool_result", "tool_use_id": answer["content"][0]["id"], "content": result}
    return [{"role": "assistant", "content": answer["content"]}, {"role": "user", "content": [block]}]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["openai-chat:any", "openai:any", "anthropic:any"])
def test_pydantic_ai_runs_on_granite_whole_and_streamed(granite, name, monkeypatch):
    from pydantic_ai import Agent, NativeOutput

    url = f"http://127.0.0.1:{granite.port}"
    for maker, base in (("OPENAI", f"{url}/v1"), ("ANTHROPIC", url)):
        monkeypatch.setenv(f"{maker}_BASE_URL", base)
        monkeypatch.setenv(f"{maker}_API_KEY", "none")
    cities = []

    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "17 degrees and snow"

    async def consume(context, events):
        async for _ in events:
            pass

    def output(question, **settings):
        greedy = {"max_tokens": 80, "extra_body": {"min_p": 1}}  # it sends Anthropic no temperature
        runs = [
            Agent(name, model_settings=greedy, **settings).run_sync(question, event_stream_handler=each)
            for each in (None, consume)
        ]
        assert runs[0].output == runs[1].output
        return runs[0].output

    assert "Paris" in output("What is the capital of France?")
    assert output("The capital is Paris. Give the result.", output_type=Capital) == Capital(city="Paris")
    if "openai" in name:  # it knows which of Anthropic's models take a schema by their names
        assert output("What is the capital of France?", output_type=NativeOutput(Capital)) == Capital(city="Paris")
    assert "17" in output("What is the weather in Oslo?", tools=[weather]) and cities == ["Oslo"] * 2
