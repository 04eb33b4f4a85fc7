"""From the parameters of OpenAI's two requests to prompts and options."""

import re
import sys
from dataclasses import dataclass
from typing import Any

from kvchat import Options, UsageError

from .errors import ApiError
from .fields import Fields

MAX_CHOICES = 128  # prompts times n
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
TEXT_MAX_TOKENS = 16  # the protocol's default for /v1/completions
NO_LIMIT = sys.maxsize
PROTOCOL_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}

# These have the same name in kvchat.Options. The last seven are not OpenAI's.
_OPTIONS: dict[str, tuple[type, ...]] = {
    "temperature": (float,),
    "top_p": (float,),
    "frequency_penalty": (float,),
    "presence_penalty": (float,),
    "seed": (int,),
    "stop": (str, list),
    "top_k": (int,),
    "min_p": (float,),
    "repetition_penalty": (float,),
    "ignore_eos": (bool,),
    "regex": (str,),
    "choice": (list,),
    "cache_salt": (str,),
}
_HARMLESS = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prediction", "prompt_cache_key", "prompt_cache_retention"),  # they ask only for speed
)
_NEUTRAL = {"logit_bias": {}, "best_of": 1, "min_tokens": 0, "suffix": "", "modalities": ["text"], "functions": []}


@dataclass(frozen=True)
class ApiRequest:
    prompts: list[Any]  # as the engine takes them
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


def chat_request(body: object) -> ApiRequest:
    fields = Fields(body)
    messages = fields.take("messages", list, required=True)
    if len(messages) > MAX_MESSAGES:
        raise fields.error("messages", f"has more than {MAX_MESSAGES} items. Send fewer.")
    prompt = {
        "messages": list(map(_message, messages)),
        "continue_final_message": fields.take("continue_final_message", bool),
    }
    older_limit = _limit(fields, "max_tokens", least=1)
    limit = _limit(fields, "max_completion_tokens", least=1)
    wants_logprobs = fields.take("logprobs", bool)
    top_logprobs = fields.take_count("top_logprobs", 0, MAX_TOP_LOGPROBS)
    if top_logprobs and not wants_logprobs:
        raise fields.error("top_logprobs", "needs logprobs to be true.")
    options = {
        "max_tokens": older_limit if limit is None else limit,
        "top_logprobs": (top_logprobs or 0) if wants_logprobs else None,
        "tools": fields.take("tools", list),
        "tool_choice": fields.take("tool_choice", str, dict),
        "parallel_tool_calls": fields.take("parallel_tool_calls", bool),
    }
    return _request(fields, [prompt], options, is_chat=True)


def text_request(body: object) -> ApiRequest:
    fields = Fields(body)
    prompts = fields.take("prompt", str, list, required=True)
    if isinstance(prompts, str) or _are_ids(prompts):
        prompts = [prompts]
    if not prompts or not all(isinstance(prompt, str) or _are_ids(prompt) for prompt in prompts):
        raise fields.error("prompt", "must be a string, a list of token ids, or a list of either.")
    echoes = bool(fields.take("echo", bool))
    limit = _limit(fields, "max_tokens", least=0 if echoes else 1)
    only_echoes = limit == 0
    if only_echoes:
        limit = 1  # the engine writes at least one token, which is dropped
    top_logprobs = fields.take_count("logprobs", 0, MAX_TOP_LOGPROBS)
    options = {
        "max_tokens": TEXT_MAX_TOKENS if limit is None else limit,
        "top_logprobs": top_logprobs,
        "prompt_logprobs": echoes and top_logprobs is not None,
    }
    return _request(fields, prompts, options, is_chat=False, echoes=echoes, only_echoes=only_echoes)


def _limit(fields: Fields, name: str, least: int) -> int | None:
    limit: int | None = fields.take(name, int)
    if limit == -1:
        return NO_LIMIT
    if limit is not None and limit < least:
        raise fields.error(name, f"must be at least {least}, or -1 for no limit.")
    return limit


def _request(fields: Fields, prompts: list[Any], options: dict[str, Any], **switches: bool) -> ApiRequest:
    samples = fields.take_count("n", 1, MAX_CHOICES) or 1
    if len(prompts) * samples > MAX_CHOICES:
        raise fields.error("prompt", f"asks for more than {MAX_CHOICES} choices, with n. Split the request.")
    options |= {name: fields.take(name, *kinds) for name, kinds in _OPTIONS.items()}
    options["schema"] = _schema(fields.take("response_format", dict))
    streams = bool(fields.take("stream", bool))
    stream_options = Fields(fields.take("stream_options", dict) or {}, "stream_options")
    streams_usage = bool(stream_options.take("include_usage", bool))
    fields.refuse_rest(_HARMLESS, _NEUTRAL)
    return ApiRequest(
        prompts, _options(options), samples=samples, streams=streams, streams_usage=streams_usage, **switches
    )


def _options(given: dict[str, Any]) -> Options:
    given = {name: value for name, value in given.items() if value is not None}
    # The protocol, or other servers, allow these values.
    if given.get("seed", 0) < 0:
        given["seed"] %= 1 << 64
    if given.get("top_p") == 0:
        given |= {"top_p": 1, "top_k": 1}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    try:
        options = Options(**given)
    except UsageError as error:
        message = str(error).replace("`schema`", "`response_format`")
        named = re.search(r"`(\w+)`", message)
        raise ApiError(400, message.replace("`", ""), named[1] if named else None) from error
    stops = options.stop or ()
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise ApiError(400, f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters.", "stop")
    return options


def _are_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int}


def _schema(response_format: object) -> Any:
    if response_format is None:
        return None
    fields = Fields(response_format, "response_format")
    kind = fields.take("type", str, required=True)
    if kind == "json_schema":
        named = Fields(fields.take("json_schema", dict, required=True), "response_format.json_schema")
        schema = named.take("schema", dict, required=True)
        named.refuse_rest(harmless=("name", "description", "strict"))  # it is enforced in any case
    elif kind in ("text", "json_object"):
        schema = {"type": "object"} if kind == "json_object" else None
    else:
        raise fields.error("type", "must be text, json_object or json_schema.")
    fields.refuse_rest()
    return schema


def _message(given: object) -> dict[str, Any]:
    """Clients send back a reply as they got it, with fields of their own, which the library judges."""
    fields = Fields(given, "messages[]")
    role = fields.take("role", str, required=True)
    content = fields.take("content", str, list)
    message = {
        "role": "system" if role == "developer" else role,
        "content": "" if content == [] or (content is None and role == "assistant") else content,
        "name": fields.take("name", str),
        "tool_call_id": fields.take("tool_call_id", str),
        "reasoning_content": fields.take("reasoning_content", str) or None,
        "reasoning": fields.take("reasoning", str),
        "tool_calls": [_call(each) for each in fields.take("tool_calls", list) or ()],
    }
    return fields.rest() | message


def _call(given: object) -> dict[str, Any]:
    fields = Fields(given, "messages[].tool_calls[]")
    function = Fields(fields.take("function", dict, required=True), "messages[].tool_calls[].function")
    name = function.take("name", str, required=True)
    arguments = function.take("arguments", str, dict) or {}
    return {"id": fields.take("id", str) or "", "type": "function", "function": {"name": name, "arguments": arguments}}
