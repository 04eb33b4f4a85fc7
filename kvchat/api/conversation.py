"""A chat. It holds messages and no sequence: each turn is a request, which finds what is still cached."""

import logging
import os
import zlib
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from kvchat.cache.sequence import Sequence
from kvchat.core.errors import UsageError
from kvchat.generation.demands import Demands
from kvchat.generation.options import Options
from kvchat.generation.request import Owner

from .assistant_prefix import NO_PREFIX, AssistantPrefix, prefix_of
from .completion import Completion
from .frontend import Frontend
from .stream import Stream
from .transcript import Messages, Transcript
from .window import fit

log = logging.getLogger(__name__)


class _Engine(Protocol):
    _frontend: Frontend


class Conversation:
    """Made by Engine.converse(). Each turn computes only the tokens that the cache does not hold.

    `system` and `messages` may be edited between turns: the cache rolls back to what still matches.
    A turn without options takes the transcript's settings.
    """

    def __init__(self, engine: _Engine, system: str | None = None, *, transcript: Transcript | None = None) -> None:
        self._frontend = engine._frontend  # noqa: SLF001 (private only to keep it from users)
        self._frontend.prompter.require_template()
        if not isinstance(transcript, Transcript | None):
            raise UsageError("transcript must be a kvchat.Transcript. Transcript.load() reads one from a file.")
        self._transcript = transcript or Transcript()
        if system is not None:
            self._transcript.system = system
        self._owner = Owner()
        self._current: Stream | None = None
        self._retries = 0

    def __copy__(self) -> "Conversation":
        """A branch, which goes on by itself."""
        return Conversation(self, transcript=deepcopy(self._transcript))

    @property
    def transcript(self) -> Transcript:
        """All of the chat's state."""
        return self._transcript

    @property
    def system(self) -> str | None:
        return self._transcript.system

    @system.setter
    def system(self, text: str | None) -> None:
        self._transcript.system = text

    @property
    def messages(self) -> Messages:
        return self._transcript.messages

    @messages.setter
    def messages(self, messages: Messages) -> None:
        self._transcript.messages = messages

    # Turns.

    def send(self, text: str, options: Options | None = None) -> Completion:
        return self.stream(text, options).finish()

    def stream(self, text: str, options: Options | None = None) -> Stream:
        """The turn joins `messages` when the stream ends, unless it failed or was closed before any text."""
        self._close_current()
        return self._ask(self.messages, text, options)

    def _ask(self, earlier: Messages, text: str, options: Options | None) -> Stream:
        if not isinstance(text, str) or not text.strip():
            raise UsageError("The message is empty. Give it some text.")
        self._retries = 0
        return self._answer([*earlier, {"role": "user", "content": text}], options)

    def retry(self, options: Options | None = None) -> Completion:
        return self.stream_retry(options).finish()

    def stream_retry(self, options: Options | None = None) -> Stream:
        """Answers the last message again. The earlier reply stands, unless this one reaches its end."""
        self._close_current()
        *earlier, reply = self._transcript.require_turn("retry")
        self._retries += 1
        # A seed must not give the same reply again, even in a later run.
        sample = zlib.crc32(ascii(reply).encode()) + self._retries
        return self._answer(earlier, options, sample=sample, keeps_part=False)

    def stream_edit(self, text: str, options: Options | None = None) -> Stream:
        """Sends `text` in place of the last message. The earlier turn stands until this one joins `messages`."""
        self._close_current()
        return self._ask(self._transcript.require_turn("edit")[:-2], text, options)

    def continue_reply(self, options: Options | None = None) -> Completion:
        return self.stream_continuation(options).finish()

    def stream_continuation(self, options: Options | None = None) -> Stream:
        """Goes on with the last reply. The stream has only the new text."""
        self._close_current()
        *earlier, reply = self._transcript.require_turn("continue")
        ids = self._transcript.reply_ids
        vocab_size = self._frontend.strategy.model.config.vocab_size
        if self._transcript.model != self._frontend.model_name or max(ids, default=0) >= vocab_size:
            ids = []
        with self._frontend.lock:
            prefix = prefix_of(reply["content"], ids, self._frontend.prompter.tokenizer)
        return self._answer(earlier, options, prefix)

    def undo(self) -> str:
        """Takes back the last turn, and returns its question."""
        self._close_current()
        return self._transcript.undo()

    def _close_current(self) -> None:
        if self._current:
            self._current.close()

    def _answer(
        self,
        messages: Messages,
        options: Options | None,
        prefix: AssistantPrefix = NO_PREFIX,
        sample: int = 0,
        keeps_part: bool = True,
    ) -> Stream:
        """Replies to the last of `messages`. With the reply, they replace the transcript's.

        `keeps_part` says whether that also happens if the reply is interrupted after some text.
        """
        frontend = self._frontend
        # The stream must not refer to this object, or a dropped chat would wait for the garbage collector.
        transcript = self._transcript
        options = frontend.with_defaults(options or transcript.options())
        tools = Demands(options).shown_tools

        def encode(visible: Messages) -> list[int]:
            if prefix.ids:
                return frontend.prompter.encode(visible, transcript.system, tools=tools) + prefix.ids
            return frontend.prompter.encode(visible, transcript.system, assistant_prefix=prefix.text, tools=tools)

        with frontend.lock:
            draft = replace(transcript, messages=messages)
            window = fit(draft, encode, frontend.prompter.context, options.max_tokens, continues=prefix != NO_PREFIX)
            text_before = prefix.ids or (window.ids if prefix.text else None)
            request = frontend.request(
                window.ids, options, text_before=text_before, assistant_prefix=prefix.text, sample=sample
            )
            request.protected_tokens = frontend.protected_tokens(window.ids, messages, transcript.system, tools)
        owner = self._owner
        request.owner = owner
        # Messages are compared, not ids: a reply may be tokenized differently the next time, or lose its reasoning.
        request.follows_on = owner.seen == _fingerprint(transcript.system, messages[:-1])
        messages_before = list(transcript.messages)

        def record(completion: Completion) -> None:
            if completion.finish_reason == "interrupted" and not (completion.text and keeps_part):
                return
            if transcript.messages != messages_before:
                log.warning("The messages were changed during a reply, so that turn does not join them.")
                return
            reply = {"role": "assistant", "content": prefix.text + completion.text}
            transcript.messages[:] = [*messages, reply]
            owner.seen = _fingerprint(transcript.system, transcript.messages)
            transcript.model = frontend.model_name
            transcript.overflows = window.overflows
            transcript.reply_ids = prefix.ids + completion.token_ids
            if completion.finish_reason == "stop":
                transcript.reply_ids.pop()

        self._current = Stream(frontend, request, record)
        return self._current

    # Its part of the cache.

    def cached(self) -> AbstractContextManager[Sequence | None]:
        """Gives the chat's sequence, to be read, if the cache still has it. Meanwhile the strategy reports on it."""
        self._close_current()
        return self._frontend.showing(self._owner)

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Writes the chat's keys and values. The messages are saved by `transcript.save()`."""
        self._close_current()
        with self._frontend.lock:
            sequence = self._frontend.scheduler.idle.of(self._owner)
            self._frontend.save_cache(Path(path), sequence, len(sequence) if sequence else 0)

    def load_cache(self, path: str | os.PathLike[str]) -> list[int]:
        """Returns the ids that the next turn need not compute: none, with a warning, if the file does not fit."""
        self._close_current()
        ids = self._frontend.load_cache(Path(path), self._owner)
        if ids and self._transcript.reply_ids:  # after an undo there are none, and the cache has a turn too many
            self._owner.seen = _fingerprint(self.system, self.messages)
        return ids


def _fingerprint(system: str | None, messages: Messages) -> int:
    return hash((system, repr(messages)))
