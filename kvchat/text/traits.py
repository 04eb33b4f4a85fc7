"""What is learnt about a chat template by rendering probe messages."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from kvchat.core.tags import REASONING_TAGS

from .attempts import PROBE
from .messages import Message

HI = {"role": "user", "content": "Hi"}
_CALL_ID = "123456789"


class Ask(Protocol):
    def __call__(self, messages: Sequence[Message], variables: Mapping[str, Any], opens_reply: bool) -> dict[str, str]:
        """Answers as Sandbox.render() does."""


@dataclass(frozen=True)
class Traits:
    source: str
    variables: dict[str, Any]
    fields_read: set[str]
    controls: re.Pattern[str]
    ask: Ask

    @cached_property
    def takes_tools_in_message(self) -> bool:
        """As a text in the system message's `tools`, and not as a variable. So does Phi-4-mini's."""
        messages = [{"role": "system", "content": "Hi", "tools": PROBE}, HI]
        return "tools" in self.fields_read and PROBE in self.ask(messages, self.variables, opens_reply=True).get(
            "text", ""
        )

    @cached_property
    def writes_calls(self) -> bool:
        """DeepSeek R1's reads them, but writes none beside a content, even an empty one."""
        text = self._with_a_call
        return mentions(self.source, "tool_calls") if text is None else PROBE in text

    @property
    def hides_ids(self) -> bool:
        """Gemma 4's only pairs results with calls by them. Without any, it names every result after the last call."""
        return self._with_a_call is not None and _CALL_ID not in self._with_a_call

    @cached_property
    def text_ends_turn(self) -> bool:
        """Gemma 4's ends the turn after a text beside calls, and opens no other for the reply to their results."""
        without, beside = ((text or "").rstrip() for text in (self._with_a_call, self._render_a_call("Hi")))
        return beside.endswith(self.end_of_turn) and not without.endswith(self.end_of_turn)

    @cached_property
    def _with_a_call(self) -> str | None:
        return self._render_a_call("")

    @cached_property
    def needs_objects(self) -> bool:
        """Qwen3.5's goes through the arguments' items."""
        return self._with_a_call is not None and self._render_a_call("", arguments="{") is None

    def _render_a_call(self, text: str, arguments: str | None = None) -> str | None:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": PROBE, "arguments": arguments or {}}}
        messages: list[Message] = [
            HI,
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "content": "Hi", "tool_call_id": _CALL_ID},
        ]
        return self.ask(messages, self.variables, opens_reply=True).get("text")

    @cached_property
    def unsplit_tags(self) -> list[str]:
        """Those whose reasoning it does not find in a content: Qwen3.8's would put an empty block before it."""

        def closes_twice(closing: str) -> bool:
            messages = [HI, {"role": "assistant", "content": f"Hi{closing}Hi"}]
            return self.ask(messages, self.variables, opens_reply=False).get("text", "").count(closing) > 1

        if "reasoning_content" not in self.fields_read:
            return []
        return [tag for tag, closing in REASONING_TAGS.items() if closing in self.source and closes_twice(closing)]

    @cached_property
    def needs_whole_tools(self) -> bool:
        """A tool need have no description or parameters, but Hermes 3's template fails without them."""
        variables = self.variables | {"tools": [{"type": "function", "function": {"name": "f"}}]}
        return "broken" in self.ask([HI], variables, opens_reply=True)

    @cached_property
    def around_a_reply(self) -> tuple[str, str]:
        """What the template writes before and after an assistant's message."""
        turn = [HI, {"role": "assistant", "content": PROBE}]
        system = {"role": "system", "content": "Hi"}
        # Some templates demand a system prompt, or take only one turn.
        for messages in ([*turn, HI], [system, *turn, HI], turn, [system, *turn]):
            text = self.ask(messages, self.variables, opens_reply=False).get("text", "")
            before, probe, after = text.partition(PROBE)
            if probe:
                return before, after
        return "", ""

    @cached_property
    def space_before_reply(self) -> str:
        """Llama 2's and Mistral's replies begin with one, which decoding drops."""
        opening = self.ask([HI], self.variables, opens_reply=True).get("text")
        return " " if self.around_a_reply[0] == f"{opening} " else ""

    @cached_property
    def end_of_turn(self) -> str:
        """The control token after an assistant's message, which the EOS lists do not always have."""
        found = self.controls.match(self.around_a_reply[1].lstrip())
        return found[0] if found else ""


def mentions(source: str, name: object) -> bool:
    return bool(re.search(rf"\b{re.escape(str(name))}\b", source))
