"""A running chat: a conversation, with its display and its files."""

import gc
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kvchat import KvchatError, Options, Transcript, UsageError
from kvchat.cli import saved_caches, saved_chats
from kvchat.cli.flags import ModelFlags
from kvchat.cli.output import aside, excerpt, explained, notice, width
from kvchat.core.attachments import typed_part
from kvchat.core.budgets import kv_budget
from kvchat.core.naming import naming
from kvchat.internals import model_name, require_enforceable
from kvchat.system.interrupts import uninterrupted
from kvchat.system.storage import size_of

from . import external_editor, settings
from .display import Display
from .loading import Loading
from .record import Record
from .remembered import as_flags, settings_of

if TYPE_CHECKING:
    from kvchat import Completion, Conversation, Engine, Stream


class Pending(NamedTuple):
    """A line that is in no turn: a /file, or a message that failed or was stopped before any reply."""

    line: str
    files: dict[str, str]  # label -> how the file is quoted in the next message


class Session:
    """Only what uses `engine` waits for the model."""

    def __init__(
        self, flags: ModelFlags, strategy: str, draft: str, record: Record, flagged: dict[str, Any], display: Display
    ) -> None:
        """`flagged` has the options that reply flags gave."""
        kv_budget()  # refuses a bad one now, not at exit
        self._model_flags = flags
        self._draft = draft
        self.record = record
        self.loading = Loading(flags.model, self._loader(flags.model, strategy))
        self.display = display
        self.model_settings = settings_of(flags, strategy)
        self.has_lost_turns = False  # of a conversation that the user named
        self._reports = {name: value for name, value in flagged.items() if name in settings.REPORTS}
        self._flagged = {name: value for name, value in flagged.items() if name not in settings.REPORTS}
        self.transcript.settings = settings.overruled(self.transcript.settings, self._flagged)
        self._conversation: Conversation | None = None
        self._adopt_transcript()
        self.loading.prepare = self._open_conversation

    def _loader(self, model: str, strategy: str) -> Callable[[], "Engine"]:
        flags = replace(self._model_flags, model=model)
        return flags.loader(strategy, 1, draft=self._draft, disk_cache=True, writes_disk_cache=self.record.autosave)

    def _open_conversation(self, engine: "Engine") -> "Conversation":
        """The first call is on the loading thread. If /load comes meanwhile, `conversation` calls it again."""
        conversation = engine.converse(transcript=self.transcript)
        saved_cache = self.record.saved_cache
        if saved_cache and size_of(saved_cache):
            with suppress(UsageError):  # a new system prompt may have deleted it meanwhile
                conversation.load_cache(saved_cache)
        self._conversation = conversation
        return conversation

    def _adopt_transcript(self) -> None:
        transcript = self.transcript
        if transcript.model not in ("", self.loading.model):
            notice(f"This conversation was held with {transcript.model}; {self.loading.model} takes over.")
        transcript.model = transcript.model or self.loading.model
        self._conversation = None
        self._cache_is_new = False
        self.last: Completion | None = None
        self._pending: list[Pending] = []  # since the last message that got a reply
        self._unsent_edits: dict[str, str] = {}  # the message -> an edit of it that got no reply

    @property
    def transcript(self) -> Transcript:
        return self.record.transcript

    @property
    def settings(self) -> dict[str, Any]:
        return self.transcript.settings

    @property
    def attachments(self) -> dict[str, str]:
        """Label -> how the file is quoted in the next message."""
        return {label: text for pending in self._pending for label, text in pending.files.items()}

    @property
    def options(self) -> Options:
        return Options(**self.settings | self._reports)

    @property
    def engine(self) -> "Engine":
        return self.loading.wait()

    @property
    def conversation(self) -> "Conversation":
        engine = self.engine
        if self._conversation and self._conversation.transcript is self.transcript:
            return self._conversation
        return self._open_conversation(engine)

    @property
    def cached_tokens(self) -> int:
        with self.conversation.cached() as sequence:
            return sequence.held if sequence else 0

    # Turns.

    def send(self, text: str) -> None:
        before = len(self.transcript.messages)
        content = "\n\n".join([*self.attachments.values(), text])
        try:
            self._show(self.conversation.stream(content, self.options), files=list(self.attachments))
        except UsageError as error:
            if not self.attachments:
                raise
            names = ", ".join(self.attachments)
            # Were they kept, every later message would fail too.
            self._pending = [Pending(pending.line, {}) for pending in self._pending]
            raise UsageError(naming("{}\nNo longer attached: {}.", error, names)) from error
        finally:
            if len(self.transcript.messages) > before:
                self._pending = []
            else:
                self._pending.append(Pending(text, {}))

    def retry(self) -> None:
        self.transcript.require_turn("retry")
        try:
            self._show(self.conversation.stream_retry(self.options))
        except KeyboardInterrupt:
            aside("The earlier reply stands.")
            raise

    def edit(self) -> bool:
        """Returns whether there was a changed message to answer."""
        question: str = self.transcript.require_turn("edit")[-2]["content"]
        edited = external_editor.edit(self._unsent_edits.get(question, question))
        self._unsent_edits = {}
        if not edited.strip() or edited.strip() == question.strip():
            return False
        aside(f"> {excerpt(edited, width() - 3)}")
        try:
            self._show(self.conversation.stream_edit(edited, self.options))
        finally:
            if self.transcript.messages[-2]["content"] != edited:
                self._unsent_edits = {question: edited}
                aside("The earlier turn stands. /edit brings your changes back.")
        return True

    def continue_reply(self) -> None:
        self.transcript.require_turn("continue")
        self._show(self.conversation.stream_continuation(self.options))

    def attach(self, path: str, files: dict[str, str]) -> None:
        self._pending.append(Pending(f"/file {path}", files))

    def drop_pending(self) -> Pending | None:
        """Takes back the last line that is in no turn."""
        if not self._pending:
            return None
        pending = self._pending.pop()
        self.record.forget_typed(None, [pending.line, pending.line.removeprefix("/file ")])
        return pending

    def undo(self) -> tuple[str, list[str]]:
        """Returns what was typed of the question that was taken back, and its files."""
        files = self.transcript.files_in(self.transcript.require_turn("undo")[-2:])
        if self.record.saved_cache and size_of(self.record.saved_cache):
            _ = self.conversation  # reads that file before it is deleted, so that the earlier turns stay cached
        with uninterrupted():
            self._cache_is_new = True
            question = self.transcript.undo()
            self.record.changed()
        if files:
            question = typed_part(question)
        return question, files

    def _show(self, stream: "Stream", files: Sequence[str] = ()) -> None:
        """`files` are the labels of those that the question brings."""
        turns = self.transcript.turns
        display = self.display.for_options(self.options)
        self._cache_is_new = True
        try:
            with stream:
                display.show(stream, self.engine)
        finally:
            if not stream.error:
                with uninterrupted():  # save the turn before the status line says that it is over
                    self.last = stream.completion
                    if self.transcript.turns > turns:
                        self.transcript.files += [label for label in files if label not in self.transcript.files]
                    self.transcript.model_settings = dict(self.model_settings)
                    self.record.changed()
                sees_older_turns = len(self.transcript.messages) - self.transcript.hidden > 2
                display.finish(self.last, self.engine, sees_older_turns)

    # All else that a command can change.

    def change_setting(self, name: str, value: Any) -> dict[str, Any]:
        """Returns all that changed: a constraint takes the place of an earlier one."""
        changes = settings.with_consequences({name: value}, self.settings)
        try:
            require_enforceable(Options(**self.settings | changes))
        except UsageError as error:
            raise UsageError(explained(error, prefix="")) from error
        self.transcript.settings |= changes
        self.record.changed()
        return changes

    def switch_strategy(self, strategy: str) -> tuple[int, int]:
        """Returns how many tokens were cached, and how many came along."""
        held = self.cached_tokens
        self.engine.switch_strategy(strategy)
        self.model_settings["strategy"] = strategy
        self.transcript.model_settings["strategy"] = strategy
        self.record.changed()
        gc.collect()  # the old cache may be in a cycle, and is large
        return held, self.cached_tokens

    def switch_model(self, model: str) -> None:
        """The old model stays until the new one has loaded, so both must fit in memory."""
        if self._model_flags.parallel:
            raise UsageError("A split model cannot be changed. Exit, and resume with another --model.")
        self.loading.wait()
        aside(f"Loading {model_name(model)}.")
        try:
            engine = self._loader(model, self.model_settings["strategy"])()
            conversation = engine.converse(transcript=self.transcript)
        except Exception as error:  # whatever it is, the chat can go on
            problem = error if isinstance(error, KvchatError) else f"Cannot load {model}: {error!r:.200}"
            raise UsageError(naming("{}\nStill using {}.", problem, self.loading.model)) from error
        with uninterrupted():
            self.loading.replace(model, engine)
            self._conversation = conversation
            self.last = None
            self.record.saved_cache = None
            self.transcript.model = self.loading.model
            self.transcript.reply_ids = []  # they are the old tokenizer's
            self.record.changed()
        gc.collect()  # the old model may be in a cycle

    def clear(self) -> str | None:
        """Returns the name of the old conversation, if all of it is saved."""
        self.leave()
        old = self.transcript
        name = None if self.record.behind else self.record.name
        self.record.begin(Transcript(system=old.system))
        self._adopt_transcript()
        self.transcript.settings = dict(old.settings)
        return name

    def load(self, name: str) -> None:
        settings.overruled(saved_chats.read(name).settings, self._flagged)  # an error must change nothing
        self.leave()
        self.record.open(name)
        self._adopt_transcript()
        self.transcript.settings = settings.overruled(self.settings, self._flagged)
        stored = self.transcript.model_settings
        others = {setting: value for setting, value in stored.items() if value != self.model_settings.get(setting)}
        if others:
            notice(f"This conversation was held with {as_flags(others)}, which /load does not bring back.")

    def leave(self) -> None:
        """Saves what is still to be saved of this conversation."""
        record = self.record
        if record.behind:
            record.changed()
        if record.behind and (record.autosave or record.name):
            notice("The last changes to that conversation are not saved.")
        if record.behind and record.autosave and record.is_named_by_user:
            self.has_lost_turns = True
        if self.attachments:
            notice(f"Never sent, since no message followed: {', '.join(self.attachments)}.")
        self._save_cache()

    def _save_cache(self) -> None:
        record = self.record
        if not (record.autosave and record.name and record.claim):
            return
        path = record.claim.cache_path
        is_saved = path == record.saved_cache and not self._cache_is_new
        if is_saved or not self._conversation or not self.loading.done:
            return
        saved_caches.keep_within_budget(path, self.engine, self.conversation)
        self._cache_is_new = False
        record.saved_cache = path
