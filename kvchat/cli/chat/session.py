"""A running chat: its transcript, kept in step with the model's cache and with the disk."""

import gc
import zlib
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvchat.cli import saved_caches, transcripts
from kvchat.cli.output import aside, notice
from kvchat.cli.transcripts import Transcript
from kvchat.core.errors import UsageError
from kvchat.generation.options import Options
from kvchat.system.interrupts import uninterrupted

from .display import Display
from .loading import Loading
from .record import Record

if TYPE_CHECKING:
    from kvchat.api.completion import Completion
    from kvchat.api.conversation import Conversation, Messages
    from kvchat.api.engine import Engine
    from kvchat.cache.strategy import Sequence


class Session:
    """Only what uses `engine` waits for the model."""

    def __init__(self, loading: Loading, record: Record, options: Options, display: Display) -> None:
        saved_caches.budget()  # refuses a bad one now, not at exit
        self.loading, self.record, self.display, self._flags = loading, record, display, options
        self._conversation: Conversation | None = None
        self._adopt_transcript()
        self._restored: dict[Path | None, Sequence] = {}
        loading.prepare = self._restore_early

    def _restore_early(self, engine: "Engine") -> None:
        """On the loading thread. A command may open another conversation meanwhile."""
        path = self.record.saved_cache
        self._restored[path] = engine._restored(path)

    def _adopt_transcript(self) -> None:
        transcript = self.transcript
        if transcript.model not in ("", self.loading.model):
            notice(f"This conversation was held with {transcript.model}; {self.loading.model} takes over.")
        transcript.model = transcript.model or self.loading.model
        for option in fields(Options):  # a flag overrules what was saved
            if getattr(self._flags, option.name) != option.default:
                transcript.settings.pop(option.name, None)
        if self._conversation:
            self.engine._discard(self._conversation._sequence)
        self._conversation, self._retries, self._cache_is_new = None, 0, False
        self.last: Completion | None = None
        self.attachments: dict[str, str] = {}  # name -> how it is quoted in the next message

    @property
    def transcript(self) -> Transcript:
        return self.record.transcript

    @property
    def options(self) -> Options:
        return replace(self._flags, **self.transcript.settings)

    @property
    def options_with_defaults(self) -> Options:
        return self.options.with_defaults(self.engine._prompter.checkpoint.generation)

    @property
    def engine(self) -> "Engine":
        return self.loading.wait()

    @property
    def conversation(self) -> "Conversation":
        engine, transcript = self.engine, self.transcript
        if self._conversation is None:
            self._conversation = engine.converse()
            self._conversation.messages = transcript.messages  # one list, which both may change
            if engine.strategy.context > transcript.context:  # more may fit than did then
                transcript.hidden = 0
            transcript.context = engine.strategy.context
            early, self._restored = self._restored, {}
            sequence = early.pop(self.record.saved_cache, None)
            for unwanted in early.values():
                engine._discard(unwanted)
            self._conversation._sequence = sequence or engine._restored(self.record.saved_cache)
        self._conversation.system, self._conversation._hidden = transcript.system, transcript.hidden
        return self._conversation

    def send(self, text: str) -> None:
        before, self._retries = len(self.transcript.messages), 0
        content = "\n\n".join([*self.attachments.values(), text])
        try:
            self._answer([*self.transcript.messages, {"role": "user", "content": content}])
        except UsageError as error:  # were the files kept, every later message would fail too
            names, self.attachments = ", ".join(self.attachments), {}
            raise UsageError(f"{error}\nNo longer attached: {names}." if names else str(error)) from error
        finally:
            if len(self.transcript.messages) > before:
                self.attachments = {}

    def retry(self) -> None:
        *earlier, reply = self.turns_so_far("retry")
        self._retries += 1
        try:  # a seed must not give the same reply again, even in a later run
            self._answer(earlier, sample=zlib.crc32(ascii(reply).encode()) + self._retries, keeps_part=False)
        except KeyboardInterrupt:
            aside("The earlier reply stands.")
            raise

    def go_on(self) -> None:
        *earlier, reply = self.turns_so_far("continue")
        self._answer(earlier, begun=reply["content"].rstrip("\ufffd"))  # it may have ended inside a character

    def undo(self) -> str:
        """Returns the question that was taken back."""
        question = self.turns_so_far("undo")[-2]["content"]
        with uninterrupted():
            del self.transcript.messages[-2:]
            if self.transcript.hidden >= len(self.transcript.messages):
                self.transcript.hidden = 0
            self.record.changed()
        return question

    def turns_so_far(self, verb: str) -> "Messages":
        if not self.transcript.messages:
            raise UsageError(f"There is no turn to {verb}. Send a message first.")
        return self.transcript.messages

    def _answer(self, messages: "Messages", begun: str = "", sample: int = 0, keeps_part: bool = True) -> None:
        conversation = self.conversation
        stream = conversation._answer(messages, self.options, begun, sample, keeps_part)
        self._cache_is_new = True
        try:
            with stream:
                self.display.show(stream, self.engine, begun)
        finally:
            if not stream._failed:
                with uninterrupted():  # what marks a turn as finished comes after it is saved
                    self.last, self.transcript.hidden = stream.completion, conversation._hidden
                    self.transcript.model = self.loading.model
                    self.record.changed()
                self.display.finish(self.last, self.engine, len(messages) - conversation._hidden > 1)

    def change_setting(self, name: str, value: Any) -> None:
        replace(self.options, **{name: value})  # checks it
        self.transcript.settings[name] = value
        self.record.changed()

    def switch_strategy(self, strategy: str) -> tuple[int, int]:
        """Returns how many tokens were cached, and how many came along."""
        conversation = self.conversation
        held = len(conversation._sequence or ())
        conversation._sequence = self.engine._switch(strategy, conversation._sequence)
        gc.collect()  # the old cache may be in a cycle, and is large
        return held, len(conversation._sequence)

    def clear(self) -> str | None:
        """Returns the name of the old conversation, if all of it is saved."""
        self.leave()
        old, name = self.transcript, None if self.record.behind else self.record.name
        self.record.begin(Transcript(system=old.system))
        self._adopt_transcript()
        self.transcript.settings = dict(old.settings)
        return name

    def load(self, name: str) -> None:
        transcripts.read(name)  # a bad name must change nothing
        self.leave()
        self.record.open(name)
        self._adopt_transcript()

    def leave(self) -> None:
        """Saves what is still to be saved of this conversation."""
        record, sequence = self.record, self._conversation._sequence if self._conversation else None
        if record.behind:
            record.changed()
        if record.autosave and record.name and record.claim and sequence and len(sequence):
            path = record.claim.cache_path
            if self._cache_is_new or path != record.saved_cache:
                saved_caches.keep_within_budget(path, self.engine, sequence)
                self._cache_is_new, record.saved_cache = False, path
        with suppress(OSError):  # the terminal may have gone
            if record.behind and (record.autosave or record.name):
                notice("The last changes to that conversation are not saved.")
            if self.attachments:
                notice(f"Never sent, since no message followed: {', '.join(self.attachments)}.")
