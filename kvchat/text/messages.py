"""Prompts as users give them, checked and brought into the one form that templates get."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

from kvchat.core.errors import UsageError
from kvchat.core.strict_json import parse_json

Message = Mapping[str, Any]
# A mapping is a line of a batch: `prompt` or `messages`, and perhaps `continue_final_message` and `options`.
Prompt = str | Sequence[Message] | Sequence[int] | Mapping[str, Any]

ROLES = ("system", "user", "assistant", "tool")
OPTIONAL_FIELDS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
_PROMPT_FIELDS = ("prompt", "messages", "continue_final_message", "options")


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


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Copies, each with one text as its content."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UsageError("messages must be a list with at least one message.")
    return [_checked(message) for message in messages]


def _checked(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise UsageError("Each message must have a role and a content.")
    given = {name: value for name, value in message.items() if value not in (None, [])}
    for name in given:
        if name not in ("role", "content", *OPTIONAL_FIELDS):
            optional = ", ".join(OPTIONAL_FIELDS)
            raise UsageError(f"A message has no field {name!r:.40}. Give a role, a content, and at most {optional}.")
    if given.get("role") not in ROLES:
        raise UsageError(f"A message's role must be one of {', '.join(ROLES)}.")
    if given.get("tool_calls"):
        given.setdefault("content", "")
        if not isinstance(given["tool_calls"], list | tuple):
            raise UsageError("A message's tool_calls must be a list.")
        given["tool_calls"] = list(map(_with_parsed_arguments, given["tool_calls"]))
    return given | {"content": _text_of(given.get("content"))}


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's protocol has them as a string of JSON, which templates would quote again."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(function.get("arguments"), str):
        with suppress(ValueError):  # a model wrote them, so they need not be JSON
            return {**call, "function": {**function, "arguments": parse_json(function["arguments"] or "{}")}}
    return call


def _text_of(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise UsageError("A message's content must be a string, or a list of text parts.")
    for part in content:
        if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise UsageError('kvchat reads only text. Give each part of a content as {"type": "text", "text": "..."}.')
    return "".join(part["text"] for part in content)
