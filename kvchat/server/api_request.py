"""From the parameters of OpenAI's two requests to prompts and options."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvchat import Options

from .bodies import MAX_CHOICES, SHARED_OPTIONS, Body, ChatBody, Message, ResponseFormat, TextBody, refusal

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
TEXT_MAX_TOKENS = 16  # the protocol's default for /v1/completions
NO_LIMIT = sys.maxsize
PROTOCOL_SAMPLING = {"temperature": 1, "min_p": 0}  # where kvchat's own defaults differ


@dataclass(frozen=True)
class ApiRequest:
    prompts: Sequence[Any]  # as the engine takes them
    options: Options
    is_chat: bool
    samples: int
    streams: bool
    streams_usage: bool
    echoes: bool = False
    only_echoes: bool = False  # max_tokens is 0

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.samples


def chat_request(given: object) -> ApiRequest:
    body = ChatBody.read(given)
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs", "needs logprobs to be true.")
    effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
    prompt = {
        "messages": list(map(_message, body.messages)),
        "continue_final_message": body.continue_final_message,
        "template_variables": effort | (body.chat_template_kwargs or {}),
    }
    older_limit = _limit(body.max_tokens, "max_tokens", least=1)
    options = {
        "max_tokens": _limit(body.max_completion_tokens, "max_completion_tokens", least=1) or older_limit,
        "top_logprobs": body.top_logprobs if body.logprobs else None,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
    }
    return _request(body, [prompt], options, is_chat=True)


def text_request(given: object) -> ApiRequest:
    body = TextBody.read(given)
    prompts = [body.prompt] if isinstance(body.prompt, str) or _are_ids(body.prompt) else body.prompt
    if not prompts or not all(isinstance(prompt, str) or _are_ids(prompt) for prompt in prompts):
        raise refusal("prompt", "must be a string, a list of token ids, or a list of either.")
    if len(prompts) * body.n > MAX_CHOICES:
        raise refusal("prompt", f"asks for more than {MAX_CHOICES} choices, with n. Split the request.")
    limit = _limit(body.max_tokens, "max_tokens", least=0 if body.echo else 1)
    options = {
        # The engine writes at least one token, which is dropped if only the echo is wanted.
        "max_tokens": TEXT_MAX_TOKENS if limit is None else max(limit, 1),
        "top_logprobs": body.logprobs,
        "prompt_logprobs": body.echo and body.logprobs is not None,
    }
    return _request(body, prompts, options, is_chat=False, echoes=body.echo, only_echoes=limit == 0)


def _limit(limit: int | None, name: str, least: int) -> int | None:
    if limit == -1:
        return NO_LIMIT
    if limit is not None and limit < least:
        raise refusal(name, f"must be at least {least}, or -1 for no limit.")
    return limit


def _request(body: Body, prompts: Sequence[Any], own_options: dict[str, Any], **switches: bool) -> ApiRequest:
    given = {name: getattr(body, name) for name in SHARED_OPTIONS if name in body.model_fields_set} | own_options
    # The protocol, or other servers, allow these values.
    if given.get("seed", 0) < 0:
        given["seed"] %= 1 << 64
    if given.get("top_p") == 0:
        given |= {"top_p": 1, "top_k": 1}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    options = Options(**given, schema=_schema(body.response_format))
    stops = options.stop or ()
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise refusal("stop", f"takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters.")
    streams_usage = body.stream_options.include_usage
    return ApiRequest(prompts, options, samples=body.n, streams=body.stream, streams_usage=streams_usage, **switches)


def _are_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int}


def _schema(wanted: ResponseFormat) -> dict[str, Any] | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise refusal("response_format.json_schema", "goes with the type json_schema. Give both, or neither.")
    if wanted.json_schema:
        return wanted.json_schema.content
    return {"type": "object"} if wanted.type == "json_object" else None


def _message(message: Message) -> dict[str, Any]:
    is_blank = message.content == [] or (message.content is None and message.role == "assistant")
    return dict(iter(message)) | {
        "role": "system" if message.role == "developer" else message.role,
        "content": "" if is_blank else message.content,
        "reasoning_content": message.reasoning_content or None,
    }
