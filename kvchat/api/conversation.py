"""A chat: its whole transcript, and the part of it that fits the context."""

import logging
from bisect import bisect_left
from typing import TYPE_CHECKING

from kvchat.cache.strategy import Sequence, common_prefix
from kvchat.core.errors import CacheFullError, UsageError
from kvchat.generation.options import Options

from .completion import Completion
from .stream import Stream

if TYPE_CHECKING:
    from .engine import Engine

log = logging.getLogger(__name__)

Messages = list[dict[str, str]]


class Conversation:
    """Made by Engine.converse(). Each turn computes only the tokens that the cache does not hold.

    `system` and `messages` may be edited between turns: the cache rolls back to what still matches.
    """

    def __init__(self, engine: "Engine", system: str | None = None) -> None:
        self.system = system
        self.messages: Messages = []  # user and assistant, in turn
        self._engine = engine
        self._hidden = 0  # how many first messages the model no longer sees
        self._sequence: Sequence | None = None
        self._current: Stream | None = None

    def send(self, text: str, options: Options | None = None) -> Completion:
        return self.stream(text, options).finish()

    def stream(self, text: str, options: Options | None = None) -> Stream:
        """The turn joins `messages` when the stream ends, unless it failed or was closed before any text."""
        if self._current:
            self._current.close()
        if not text.strip():
            raise UsageError("The message is empty. Give it some text.")
        return self._answer([*self.messages, {"role": "user", "content": text}], options)

    def _answer(
        self, messages: Messages, options: Options | None, begun: str = "", sample: int = 0, keeps_part: bool = True
    ) -> Stream:
        """Replies to the last of `messages`, going on from `begun`. With the reply, they replace the transcript."""
        ids, hidden = self._fit(messages, options, begun)
        reply = self._engine._prompter.reply(ids, options, sample=sample, begun=bool(begun))
        self._sequence = self._engine._claim(self._sequence)

        def record(completion: Completion | None) -> None:
            if completion and ((completion.text and keeps_part) or completion.finish_reason != "interrupted"):
                self.messages[:] = [*messages, {"role": "assistant", "content": begun + completion.text}]
                self._hidden = hidden

        self._current = self._engine._stream(reply, self._sequence, keep=True)
        self._current._on_end.append(record)
        return self._current

    def _fit(self, messages: Messages, options: Options | None, begun: str) -> tuple[list[int], int]:
        """The prompt, and how many messages it leaves out."""
        context = self._engine.strategy.context
        if self._hidden >= len(self.messages):  # the transcript was cut short
            self._hidden = 0
        turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
        starts = [index for index in turns if index >= self._hidden]

        def within(start: int, limit: int) -> list[int] | None:
            try:
                ids = self._engine._prompter.encode(messages[start:], self.system, begun=begun)
            except CacheFullError:
                return None
            return ids if len(ids) <= limit else None

        room_for_reply = min((options and options.max_tokens) or context, context // 4)
        if ids := within(starts[0], context - room_for_reply):
            return ids, starts[0]
        # Dropping means computing all the rest again, so free half the context while at it.
        start = starts[bisect_left(starts[:-1], True, key=lambda start: bool(within(start, context // 2)))]
        ids = self._engine._prompter.encode(messages[start:], self.system, begun=begun)
        if (dropped := starts.index(start)) and len(ids) < context:
            log.warning(
                "The context of %d tokens is full: the model no longer sees the oldest %s. The transcript keeps all.",
                context,
                "turn" if dropped == 1 else f"{dropped} turns",
            )
        return ids, start

    def _last_turn(self) -> tuple[list[int], list[int], list[int]]:
        """The ids of what came before the last question, of that question, and of its reply."""
        visible = self.messages[min(self._hidden, len(self.messages) - 2) :]

        def through_reply(messages: Messages) -> list[int]:
            return self._engine._prompter.encode(messages[:-1], self.system, begun=messages[-1]["content"])

        whole, prompt = through_reply(visible), self._engine._prompter.encode(visible[:-1], self.system)
        asked = common_prefix(prompt, whole)
        before = common_prefix(through_reply(visible[:-2]), prompt[: asked - 1]) if len(visible) > 2 else 0
        return whole[:before], whole[before:asked], whole[asked:]
