"""Prompts as users give them, checked and brought into the one form that templates get."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeGuard

from kvchat.core.errors import UsageError
from kvchat.core.strict_json import as_json, parse_json

from .calls import ToolCall
from .tools import Tool, check_tools

Message = Mapping[str, Any]
# A mapping is a line of a batch: `prompt` or `messages`, and perhaps the other _PROMPT_FIELDS.
Prompt = str | Sequence[Message] | Sequence[int] | Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
# Elsewhere these change the reply, so they cannot be ignored as other unknown fields are.
_UNSUPPORTED = {
    **dict.fromkeys(("audio", "images"), "kvchat reads only text. Drop it."),
    **dict.fromkeys(("prefix", "partial"), "Use continue_final_message."),
    "function_call": "Give it as one of tool_calls.",
    "refusal": "Give it as the content.",
}
_MAX_SPELLING_CHECKS = 50  # each is slow, and a request may have a hundred thousand fields
_PROMPT_FIELDS = ("prompt", "messages", "continue_final_message", "template_variables", "options")


def are_ids(prompt: object) -> TypeGuard[Sequence[int]]:
    return isinstance(prompt, list | tuple) and bool(prompt) and type(prompt[0]) is int


def unpack(prompt: Prompt) -> tuple[str | Sequence[Any], bool]:
    """The text, the messages or the ids, and whether the reply continues the last message."""
    if not isinstance(prompt, Mapping):
        return prompt, False
    for name in prompt:
        if name not in _PROMPT_FIELDS:
            raise UsageError(f"A prompt has no field {name!r:.40}. Use {', '.join(_PROMPT_FIELDS)}.")
    text = prompt.get("prompt")
    messages = prompt.get("messages")
    continues = prompt.get("continue_final_message")
    if not isinstance(continues, bool | None):
        raise UsageError(f"continue_final_message must be true or false; got {continues!r:.40}.")
    if (isinstance(text, str) or are_ids(text)) and messages is None:
        if continues:
            raise UsageError('continue_final_message needs "messages" that end with the assistant\'s. Give those.')
        return text, False
    if isinstance(messages, list | tuple) and not are_ids(messages) and text is None:
        return messages, bool(continues)
    raise UsageError('Give an object with either "prompt" (a string) or "messages" (a list).')


def variables_of(prompt: Prompt) -> Mapping[str, Any]:
    """Those that it sets for the chat template."""
    variables = prompt.get("template_variables") if isinstance(prompt, Mapping) else None
    if not isinstance(variables, Mapping | None):
        raise UsageError('template_variables must be an object, such as {"enable_thinking": false}.')
    return variables or {}


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Copies, each with one text as its content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError("messages must be a list with at least one message.")
    if not all(isinstance(message, Mapping) for message in messages):
        raise UsageError("Each message must have a role and a content.")
    given = [{name: value for name, value in message.items() if value not in (None, [])} for message in messages]
    _require_no_misspelt_field(given)
    return list(map(_checked, given))


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    if reasoning := given.pop("reasoning", None):
        given.setdefault("reasoning_content", reasoning)
    for name, remedy in _UNSUPPORTED.items():
        if given.get(name):
            raise UsageError(f"A message's {name} is not supported. {remedy}")
    if given.get("role") not in ROLES:
        raise UsageError(f"A message's role must be one of {', '.join(ROLES)}.")
    if "tool_calls" in given:
        given.setdefault("content", "")
        if not isinstance(given["tool_calls"], list | tuple):
            raise UsageError("A message's tool_calls must be a list.")
        given["tool_calls"] = list(map(_checked_call, given["tool_calls"]))
    if not isinstance(given.get("tools", ""), str):
        given["tools"] = as_json(given["tools"], "A message's tools")
    separator = "\n" if given["role"] == "tool" else ""  # a tool's parts are as a rule the items of a list
    return given | {"content": _text_of(given.get("content"), separator)}


def is_wrapped_result(message: Message) -> bool:
    """Some agents send a tool's result as the user's message, and Qwen's templates do not take that for a question."""
    text = _text_of(message["content"]).strip()
    return text.startswith("<tool_response>") and text.endswith("</tool_response>")


def _require_no_misspelt_field(messages: Sequence[Message]) -> None:
    """Clients add fields of their own to the messages that they send back, and those are let through."""
    others = {name: message for message in messages for name in message if name not in FIELDS}
    for name, message in islice(others.items(), _MAX_SPELLING_CHECKS):
        missing = [field for field in FIELDS if field not in message]
        if close := difflib.get_close_matches(str(name)[:40].lower(), missing, n=1, cutoff=0.89):
            raise UsageError(f"A message has no field {name!r:.40}. Did you mean {close[0]}?")


def _checked_call(call: object) -> dict[str, Any]:
    """In OpenAI's form. It may also be given as kvchat reports it."""
    if isinstance(call, ToolCall):
        call = vars(call)
    if isinstance(call, Mapping) and "function" not in call:
        function = {"name": call.get("name"), "arguments": call.get("arguments")}
        call = {"type": "function", "function": function} | ({"id": call["id"]} if "id" in call else {})
    if not (isinstance(call, Mapping) and _has_name(call["function"])):
        raise UsageError('Give each of tool_calls as {"function": {"name": "f", "arguments": {...}}}.')
    arguments = call["function"].get("arguments") or {}
    if not isinstance(arguments, str | Mapping) or not isinstance(call.get("id") or "", str):
        raise UsageError("In tool_calls, an id must be a string, and arguments a string or an object. Correct it.")
    if isinstance(arguments, str):  # as in OpenAI's protocol; templates would quote it again
        with suppress(ValueError):  # a model wrote them, so they need not be JSON
            arguments = parse_json(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _has_name(function: object) -> bool:
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def declared_tools(messages: object) -> tuple[Tool, ...]:
    """Those in the first message's own `tools`, where Phi-4-mini takes them. That may be any text, and name none."""
    if not (isinstance(messages, list | tuple) and messages and isinstance(messages[0], Mapping)):
        return ()
    listed = messages[0].get("tools")
    if isinstance(listed, str):
        with suppress(ValueError):
            listed = parse_json(listed)
    if not isinstance(listed, list | tuple):
        return ()
    functions = [each.get("function", each) for each in listed if isinstance(each, Mapping)]
    return check_tools([{"type": "function", "function": _with_schema(each)} for each in functions if _has_name(each)])


def _with_schema(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Phi's examples give `parameters` by name, and not as a schema."""
    parameters = function.get("parameters")
    if isinstance(parameters, Mapping) and parameters.get("type") != "object" and "properties" not in parameters:
        return {**function, "parameters": {"type": "object", "additionalProperties": True}}
    return function


def _text_of(content: object, separator: str = "") -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise UsageError("A message's content must be a string, or a list of text parts.")
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise UsageError('kvchat reads only text. Give each part of a content as {"type": "text", "text": "..."}.')
    return separator.join(part["text"] for part in content)
