"""Changes to a conversation that keep its meaning, for a chat template that cannot take it as it is."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

from .messages import Message

Messages = list[Message]


class Repair(NamedTuple):
    apply: Callable[[Messages], Messages]
    notice: str


def _joined(messages: Sequence[Message]) -> Message:
    joined = {name: value for message in messages for name, value in message.items()}
    for name in joined.keys() & {"content", "reasoning_content", "thinking"}:
        joined[name] = "\n\n".join(str(message[name]) for message in messages if message.get(name))
    if any(message.get("name") != joined.get("name") for message in messages if message["role"] == joined["role"]):
        del joined["name"]  # else one speaker would have said it all
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for message in messages for call in message.get("tool_calls", ())]
    return joined


def _join_neighbours(messages: Messages) -> Messages:
    repaired: Messages = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        neighbours = list(group)
        repaired += neighbours if role == "tool" or len(neighbours) == 1 else [_joined(neighbours)]
    return repaired


def _fold_system_prompt(messages: Messages) -> Messages:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    return [_joined(messages[:2]), *messages[2:]]


def _later_system_as_user(messages: Messages) -> Messages:
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    later = [{**message, "role": "user"} if message["role"] == "system" else message for message in messages[first:]]
    return [*messages[:first], *later]


def _reply_after_results(messages: Messages) -> Messages:
    repaired = messages[:1]
    for message in messages[1:]:
        if (repaired[-1]["role"], message["role"]) == ("tool", "user"):
            repaired.append({"role": "assistant", "content": " "})  # some templates reject an empty one too
        repaired.append(message)
    return repaired


def _with_results(messages: Messages) -> Iterator[tuple[Message, Messages]]:
    """Each message, and the tools' results that follow it."""
    starts = [index for index, message in enumerate(messages) if message["role"] != "tool" or not index]
    for start, end in zip(starts, [*starts[1:], len(messages)]):
        yield messages[start], messages[start + 1 : end]


def _answered(calls: Sequence[Any], results: Messages) -> list[int | None]:
    """For each result, the index of its call: the one with its id, or else the first that no result names."""
    with_id = {str(call["id"]): index for index, call in reversed(list(enumerate(calls))) if call.get("id")}
    answered = [with_id.pop(str(result.get("tool_call_id")), None) for result in results]
    unanswered = iter(sorted(set(range(len(calls))) - set(answered)))
    return [next(unanswered, None) if index is None else index for index in answered]


def results_in_order(messages: Sequence[Message]) -> Messages:
    """In that of their calls, which is all that pairs them where a template writes no ids."""
    ordered: Messages = []
    for message, results in _with_results(list(messages)):
        calls = message.get("tool_calls", ())
        places = [len(calls) if index is None else index for index in _answered(calls, results)] if results else []
        ordered += [message, *(result for _, result in sorted(zip(places, results), key=lambda pair: pair[0]))]
    return ordered


def _one_call_a_turn(messages: Messages) -> Messages:
    repaired: Messages = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            repaired += [message, *results]
            continue
        answered = _answered(calls, results)
        result_of = dict(zip(answered, results))
        for index, call in enumerate(calls):
            turn = {"role": message["role"], "content": ""} if index else message
            repaired.append({**turn, "tool_calls": [call]})
            if index in result_of:
                repaired.append(result_of[index])
        repaired += [result for result, index in zip(results, answered) if index is None]
    return repaired


def _with_text_as_reasoning(message: Message) -> Message:
    if not (message.get("tool_calls") and message["content"]):
        return message
    texts = (message.get("reasoning_content"), message["content"])
    return {**message, "content": "", "reasoning_content": "\n\n".join(str(text) for text in texts if text)}


def _text_joins_reasoning(messages: Messages) -> Messages:
    return [_with_text_as_reasoning(message) if message.get("reasoning_content") else message for message in messages]


def with_latest_texts_as_reasoning(messages: Sequence[Message]) -> Messages:
    """Those beside a call, since the last question."""
    start = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [*messages[:start], *map(_with_text_as_reasoning, messages[start:])]


def with_objects_as_arguments(message: Message) -> dict[str, Any]:
    """Clients send back a streamed call that was cut short."""

    def repaired(call: Any) -> Any:
        is_sound = isinstance(call["function"]["arguments"], Mapping)
        return call if is_sound else {**call, "function": {**call["function"], "arguments": {}}}

    return {**message, "tool_calls": list(map(repaired, message["tool_calls"]))}


def with_call_ids(messages: Messages) -> Messages:
    """Of nine characters. An id depends on nothing after it, so a prompt stays the start of the next."""
    missing = count()

    def short(given: object) -> str:
        text = str(given or f"missing {next(missing)}")
        return text if re.fullmatch("[a-zA-Z0-9]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    repaired: Messages = []
    for message, results in _with_results(messages):
        given = message.get("tool_calls", ())
        calls = [{**call, "id": short(call.get("id"))} for call in given]
        if message["role"] == "tool":
            results = [message, *results]
        else:
            repaired.append({**message, "tool_calls": calls} if calls else message)
        for result, index in zip(results, _answered(given, results)):
            call_id = short(result.get("tool_call_id")) if index is None else calls[index]["id"]
            repaired.append({**result, "tool_call_id": call_id})
    return repaired


FOLD_SYSTEM_PROMPT = Repair(_fold_system_prompt, "has no system role; the system prompt joins the first message")
REPAIRS = (  # in the order in which they are applied
    Repair(_later_system_as_user, "takes no system message after the first turn; it becomes the user's"),
    Repair(_join_neighbours, "takes no two messages of one role in a row; they are joined"),
    FOLD_SYSTEM_PROMPT,
    Repair(_reply_after_results, "needs a reply after a tool's result; a blank one is added"),
    Repair(with_call_ids, "needs call ids of nine characters; others are mapped to such"),
    Repair(_one_call_a_turn, "takes one call at a time; each call and its result become a turn"),
    Repair(_text_joins_reasoning, "takes either reasoning or a text beside tool calls; they are joined"),
)


def apply_repairs(messages: Sequence[Message], allowed: Collection[Repair]) -> tuple[Messages, list[Repair]]:
    """What the repairs make of them, and which of those changed anything."""
    version = list(messages)
    made = []
    for repair in REPAIRS:
        if repair in allowed and (changed := repair.apply(version)) != version:
            version = changed
            made.append(repair)
    return version, made
