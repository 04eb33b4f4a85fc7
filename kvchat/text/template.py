"""From messages to token ids, through the checkpoint's own chat template."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from kvchat.core.errors import ModelError, UsageError
from kvchat.core.strict_json import as_json
from kvchat.core.tags import REPLY_TAGS

from .calls import HERMES, UNKNOWN, as_hermes, form_of
from .messages import OPTIONAL_FIELDS, Message
from .sandbox import renderer
from .tokenizer import NAMED_TOKENS, Tokenizer, any_of
from .tools import Tool, name_of

log = logging.getLogger(__name__)

_PROBE = "73190462"  # stands for a message; no template would change these digits, or write them by itself


class ChatTemplate:
    """The model sees every message, or the user is told; and no text of the user's becomes a control token."""

    def __init__(self, source: str, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> None:
        self.source = source
        self.tokenizer = tokenizer
        self.variables = dict(variables or {})
        as_json(self.variables, "Template variables")
        for name in self.variables:
            if name in ("messages", "add_generation_prompt") or not self._mentions(name):
                raise UsageError(f"The chat template has no variable {name!r} to set. Check the spelling, or drop it.")
        # Some checkpoints leave their role markers unflagged, so any token that the template writes counts too.
        special = {text for text, number in tokenizer.added.items() if number in tokenizer.special}
        written = {text for text in tokenizer.added if text in source and text.strip()}
        self._controls = any_of(special | written)
        # A model's own <think> or <tool_call> goes back as the token that it was.
        markers = {text for text in written if not re.fullmatch(r"</?\w+>", text)}
        self._reply_controls = any_of((special | markers) - REPLY_TAGS)
        self.call_form = form_of(source)
        self._told: set[str] = set()

    def _mentions(self, name: object) -> bool:
        return bool(re.search(rf"\b{re.escape(str(name))}\b", self.source))

    def _tell_once(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            log.warning("%s", notice)

    # Messages to ids.

    def encode(
        self,
        messages: Sequence[Message],
        assistant_prefix: str = "",
        continues: bool = False,
        tools: Sequence[Tool] = (),
    ) -> list[int]:
        """The prompt for a reply, and what has been written of it. With `continues`, that is the last message.

        A control token inside the user's text gets a mark inside it, so that the tokenizer reads it as text.
        """
        given = self._with_tools(tools) if tools else self.variables
        used = set(self.source + as_json([messages, assistant_prefix, given], "Messages"))
        if self.call_form == HERMES and not self._mentions("tool_calls"):
            messages = list(map(_with_calls_in_content, messages))
        mark = next(chr(code) for code in range(0x10FFFD, 0x80, -1) if chr(code) not in used)

        def escaped(value: Any, is_reply: bool = False) -> Any:
            controls = self._reply_controls if is_reply else self._controls
            return _map_texts(value, lambda text: controls.sub(lambda hit: hit[0][0] + mark + hit[0][1:], text))

        messages = [escaped(message, message["role"] == "assistant") for message in messages]
        variables = {name: each if name in NAMED_TOKENS else escaped(each) for name, each in given.items()}
        text = self._render_open(messages, variables) if continues else self.render(messages, variables)
        if tools and name_of(tools[0]) not in text:
            raise _no_tools_error()
        if assistant_prefix and not assistant_prefix[0].isspace():
            text += self._space_before_reply
        text += escaped(assistant_prefix, is_reply=True)
        return self.tokenizer.encode(text, mark if mark in text else "")

    def _with_tools(self, tools: Sequence[Tool]) -> dict[str, Any]:
        if not self._mentions("tools"):
            raise _no_tools_error()
        if "tools" in self.variables:
            raise UsageError("There are `tools`, and also a template variable of that name. Drop the variable.")
        if self.call_form == UNKNOWN:
            self._tell_once("This template's form of tool calls is unknown. Hermes', Llama 3's and Mistral's are read.")
        return self.variables | {"tools": tools}

    def _render_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Cut where the last message's text ends, as transformers does it."""
        *earlier, last = messages
        if last["role"] != "assistant":
            raise UsageError("continue_final_message needs the last message to be the assistant's. Add it.")
        probed = [*earlier, {**last, "content": f"{last['content']}{_PROBE} "}]
        text, probe, after = self.render(probed, variables, opens_reply=False).rpartition(_PROBE)
        if not probe:
            raise UsageError("The chat template does not write the last message, so it cannot be continued.")
        trims_messages = not after.startswith(" ")
        return text.rstrip() if trims_messages else text

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None, opens_reply: bool = True
    ) -> str:
        def ask(messages: Sequence[Message]) -> dict[str, str]:
            return self._ask(messages, variables or self.variables, opens_reply)

        answer = ask(messages)
        lost = _left_out(messages, answer, ask)
        roles = [message["role"] for message in messages]
        if roles[:2] == ["system", "user"] and ("rejected" in answer or 0 in lost):
            system, user, *rest = messages
            folded = [{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest]
            second_answer = ask(folded)
            if "text" in second_answer:
                self._tell_once("This chat template has no system role; the system prompt joins the first message.")
                messages = folded
                answer = second_answer
                lost = _left_out(messages, answer, ask)
        if "rejected" in answer:
            reason = answer["rejected"].rstrip(".")
            raise UsageError(f"The chat template rejects these messages: {reason}. Change them; a chat has /undo.")
        if "broken" in answer:
            raise ModelError(f"The chat template failed ({answer['broken']}). Give another with `chat_template`.")
        if not answer["text"] or (len(messages) - 1 in lost and messages[-1]["role"] == "user"):
            raise _unwritten_error()
        self._report_unseen(messages, lost)
        return answer["text"]

    def _report_unseen(self, messages: Sequence[Message], lost: list[int]) -> None:
        for index in lost:
            role = messages[index]["role"]
            self._tell_once(f"This chat template leaves out {role} messages, so the model does not see them all.")
        for name in OPTIONAL_FIELDS:
            if any(name in message for message in messages) and not self._mentions(name):
                self._tell_once(f"This chat template has no use for a message's {name}.")

    def _ask(self, messages: Sequence[Message], variables: Mapping[str, Any], opens_reply: bool) -> dict[str, str]:
        given = {"messages": [dict(message) for message in messages], "add_generation_prompt": opens_reply}
        defaults = {"tools": None, "documents": None} | self.tokenizer.named
        return renderer.render(self.source, {**defaults, **variables, **given})

    # What is learnt about the template by rendering probe messages.

    def require_messages_written(self) -> None:
        answer = self._ask([{"role": "user", "content": _PROBE}], self.variables, opens_reply=True)
        if _PROBE not in answer.get("text", _PROBE):
            raise _unwritten_error()

    @cached_property
    def _around_a_reply(self) -> tuple[str, str]:
        """What the template writes before and after an assistant's message."""
        question = {"role": "user", "content": "Hi"}
        turn = [question, {"role": "assistant", "content": _PROBE}]
        system = {"role": "system", "content": "Hi"}
        # Some templates demand a system prompt, or take only one turn.
        for messages in ([*turn, question], [system, *turn, question], turn, [system, *turn]):
            text = self._ask(messages, self.variables, opens_reply=False).get("text", "")
            before, probe, after = text.partition(_PROBE)
            if probe:
                return before, after
        return "", ""

    @cached_property
    def _space_before_reply(self) -> str:
        """Llama 2's and Mistral's replies begin with one, which decoding drops."""
        opening = self._ask([{"role": "user", "content": "Hi"}], self.variables, opens_reply=True).get("text")
        return " " if self._around_a_reply[0] == f"{opening} " else ""

    @cached_property
    def end_of_turn_ids(self) -> frozenset[int]:
        """The control token after an assistant's message, which the EOS lists do not always have."""
        found = self._controls.match(self._around_a_reply[1].lstrip())
        return frozenset([self.tokenizer.added[found[0]]] if found else [])


def _unwritten_error() -> ModelError:
    return ModelError("The chat template does not write the user's message. Give another with `chat_template`.")


def _no_tools_error() -> UsageError:
    return UsageError(
        "The chat template does not show `tools` to the model. "
        "Load a model that calls tools, or load this one with another `chat_template`."
    )


def _with_calls_in_content(message: Message) -> Message:
    """For a template that asks for calls but does not write past ones, as SmolLM3's."""
    if "tool_calls" not in message:
        return message
    content = "\n".join(filter(None, [message["content"], *map(as_hermes, message["tool_calls"])]))
    return {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}


def _left_out(
    messages: Sequence[Message], answer: dict[str, str], ask: Callable[[Sequence[Message]], dict[str, str]]
) -> list[int]:
    """Which messages the template drops. It may also just edit one, so each suspect is tried again as a probe."""
    if "text" not in answer:
        return []
    probes = {}
    for index, message in enumerate(messages):
        content = message["content"].strip()
        # A short text may be there by chance.
        if content and (len(content) < 20 or content not in answer["text"]):
            probes[index] = f"{_PROBE}{index:07}"
    if not probes:
        return []
    probed = [{**message, "content": probes.get(index, message["content"])} for index, message in enumerate(messages)]
    text = ask(probed).get("text")
    return [index for index, probe in probes.items() if text is not None and probe not in text]


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """All strings of a JSON value, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_texts(key, change): _map_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(each, change) for each in value]
    return value
