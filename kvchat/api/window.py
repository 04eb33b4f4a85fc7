"""Which of a chat's messages the model sees, when not all fit the context."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from copy import deepcopy

from kvchat.core.errors import CacheFullError
from kvchat.text.prompts import Prompter
from kvchat.text.template import check_messages

from .transcript import Messages, Transcript

log = logging.getLogger(__name__)


class Window:
    """Turns that were dropped stay hidden, since showing them again would mean computing everything again."""

    def __init__(self, prompter: Prompter, transcript: Transcript) -> None:
        self._prompter = prompter
        self._transcript = transcript
        # The messages that did not fit. Once they are edited, the transcript's `hidden` no longer holds.
        self._overflowed = deepcopy(transcript.messages[:-1]) if transcript.hidden else []

    def fit(self, messages: Messages, max_tokens: int | None, assistant_prefix: str) -> tuple[list[int], int]:
        """The prompt, and how many messages it leaves out. What precedes the first question is always kept."""
        check_messages(messages)
        context = self._prompter.context
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        preamble = messages[: questions[0]]
        first_visible = len(preamble) + self._still_hidden(messages)
        starts = [index for index in questions if index >= first_visible] or questions

        def encode(start: int) -> list[int]:
            visible = preamble + messages[start:]
            return self._prompter.encode(visible, self._transcript.system, assistant_prefix=assistant_prefix)

        room_for_reply = min(max_tokens or context, context // 4)
        ids = _within(encode, starts[0], limit=context - room_for_reply)
        if ids:
            return ids, starts[0] - len(preamble)
        # Dropping means computing all the rest again, so free half the context while at it.
        dropped = _first_turn_that_fits(encode, starts, limit=context // 2)
        ids = encode(starts[dropped])
        if dropped and len(ids) < context:
            log.warning(
                "The context of %d tokens is full: the model no longer sees the oldest %s. The transcript keeps all.",
                context,
                "turn" if dropped == 1 else f"{dropped} turns",
            )
        return ids, starts[dropped] - len(preamble)

    def settle(self, messages: Messages, hidden: int) -> None:
        """Once the reply to `messages` has joined the transcript."""
        if hidden != self._still_hidden(messages):
            self._overflowed = deepcopy(messages)
        self._transcript.hidden = hidden
        self._transcript.context = self._prompter.context

    def _still_hidden(self, messages: Messages) -> int:
        has_more_room = self._prompter.context > self._transcript.context
        was_edited = messages[: len(self._overflowed)] != self._overflowed
        if has_more_room or was_edited:
            return 0
        return self._transcript.hidden


def _within(encode: Callable[[int], list[int]], start: int, limit: int) -> list[int] | None:
    try:
        ids = encode(start)
    except CacheFullError:
        return None
    return ids if len(ids) <= limit else None


def _first_turn_that_fits(encode: Callable[[int], list[int]], starts: list[int], limit: int) -> int:
    """An index into `starts`: the last, if none fits."""

    def fits(start: int) -> bool:
        return _within(encode, start, limit) is not None

    return bisect_left(starts[:-1], True, key=fits)
