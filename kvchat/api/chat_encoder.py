"""A chat's token ids, at a cost that does not grow with its length.

A template may rewrite earlier turns, so a new turn's ids cannot simply be appended. The chat is encoded with its
middle left out instead, as it was and as it is now. If the two differ only near their ends, so do the whole chats.

    was          first  ·  ·  ·  x  y  z            the ids of the last call
    was, short   first           x  y  z
    is, short    first           x  y  z' new
    is           first  ·  ·  ·  x  y  z' new

Whenever the short chats do not fit that picture, the whole one is encoded. So it is once a question has
a tag that the template knows: a run of <tool_response>s makes Qwen3's keep reasoning from any distance.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from kvchat.cache.sequence import common_prefix
from kvchat.core.errors import KvchatError
from kvchat.text.messages import check_messages
from kvchat.text.prompts import Prompter
from kvchat.text.tools import Tool

from .transcript import Messages

_SPARE_TURNS = 3  # the last two, which a template may rewrite, and one that must show no change
_MIN_TURNS_LEFT_OUT = 8  # for fewer, one whole chat is quicker than two short ones
_TAG = re.compile(r"[<\[/]\S{3,}")


class _Encoded(NamedTuple):
    messages: Messages
    system: str | None
    tools: Sequence[Tool]
    variables: Mapping[str, Any] | None
    ids: list[int]


class ChatEncoder:
    def __init__(self, prompter: Prompter) -> None:
        self._prompter = prompter
        self._last = _Encoded([], None, (), {}, [])
        self._has_met_a_tag = False

    def encode(
        self, messages: Messages, system: str | None, tools: Sequence[Tool], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """What Prompter.encode() gives. The caller must not change the list."""
        last = self._last
        shared = _shared_messages(last.messages, messages)
        ids = None
        self._has_met_a_tag |= any(map(self._is_tagged_question, check_messages(messages[shared:] or messages[-1:])))
        if (system, tools, variables) == (last.system, last.tools, last.variables) and not self._has_met_a_tag:
            with suppress(KvchatError):  # the whole chat gives the error, if it has it too
                ids = self._spliced(messages, shared)
        ids = ids or self._prompter.encode(messages, system, tools=tools, variables=variables)
        # Copies, since messages may be edited in place.
        kept = last.messages[:shared] + deepcopy(messages[shared:])
        self._last = _Encoded(kept, system, deepcopy(tools), variables, ids)
        return ids

    def _spliced(self, messages: Messages, shared: int) -> list[int] | None:
        last = self._last
        middle = self._middle(shared)
        if middle is None:
            return None
        left_out = last.messages[middle]
        # Mistral's template writes the tools before every question that equals the last.
        if last.tools and (messages[-1] in left_out or last.messages[-1] in left_out):
            return None

        def encode(end: Messages) -> list[int]:
            short = last.messages[: middle.start] + end
            return self._prompter.encode(short, last.system, tools=last.tools, variables=last.variables)

        was = encode(last.messages[middle.stop :])
        now = encode(messages[middle.stop :])
        same_start = common_prefix(was, last.ids[: len(was)])
        same_end = common_prefix(was[::-1], last.ids[: -len(was) - 1 : -1])
        lacks_only_the_middle = same_start + same_end >= len(was)
        unchanged = common_prefix(was, now)
        # A change in the first turn after the middle may be one of many that go further back.
        second_question = _question(last.messages, range(middle.stop, shared), count=2)
        one_turn_on = encode(last.messages[middle.stop : second_question + 1])
        if not lacks_only_the_middle or unchanged < max(len(one_turn_on), len(was) - same_end):
            return None
        ids = last.ids[: len(last.ids) - len(was) + unchanged]
        ids += now[unchanged:]
        return ids

    def _middle(self, shared: int) -> slice | None:
        """The whole turns that can be left out, among the first `shared` messages."""
        if shared < 2 * (_SPARE_TURNS + _MIN_TURNS_LEFT_OUT):
            return None
        messages = self._last.messages
        start = _question(messages, range(shared), count=2)
        stop = _question(messages, range(shared - 1, -1, -1), count=min(self._largest_count + _SPARE_TURNS, shared))
        return slice(start, stop) if stop - start >= 2 * _MIN_TURNS_LEFT_OUT else None

    def _is_tagged_question(self, message: dict[str, Any]) -> bool:
        text = message["content"]
        may_have_one = message["role"] == "user" and _TAG.search(text)  # most chats then never import Jinja
        return bool(may_have_one) and any(tag in text for tag in self._tags)

    @cached_property
    def _tags(self) -> set[str]:
        return set(filter(_TAG.fullmatch, (quoted[1:-1] for quoted in self._literals("string"))))

    @cached_property
    def _largest_count(self) -> int:
        """How far the template may count. One that treats the last 20 turns apart has that number in it."""
        numbers = [int(text, 0) for text in self._literals("integer")]
        numbers += [value for value in self._prompter.require_template().variables.values() if isinstance(value, int)]
        return max(map(abs, numbers), default=0)

    def _literals(self, kind: str) -> list[str]:
        """As they are written in the template."""
        from jinja2 import Environment, TemplateSyntaxError

        template = self._prompter.require_template()
        literals = []
        for source in (template.source, template.tool_source or ""):
            with suppress(TemplateSyntaxError):  # then it is never rendered
                literals += [text for _, found, text in Environment().lex(source) if found == kind]
        return literals


def _question(messages: Messages, places: range, count: int) -> int:
    """The place of the question that is `count`-th among these places, or the last place."""
    questions = (place for place in places if messages[place]["role"] == "user")
    return next(islice(questions, count - 1, None), places[-1])


def _shared_messages(first: Messages, second: Messages) -> int:
    if second[: len(first)] == first:  # the usual case, and far quicker
        return len(first)
    return next((place for place, (one, other) in enumerate(zip(first, second)) if one != other), len(second))
