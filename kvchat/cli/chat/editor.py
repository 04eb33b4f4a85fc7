"""The prompt: editing, history, pastes and completion."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, run_in_terminal
from prompt_toolkit.application.current import set_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import History, InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.styles import Style

from kvchat.cli import input_history
from kvchat.cli.output import notice
from kvchat.cli.progress import loading_status
from kvchat.system.interrupts import interrupts

from .commands import COMMANDS
from .loading import Loading
from .record import Record

_STYLE = {"prompt": "bold ansigreen", "placeholder": "ansibrightblack"}


class PrivateHistory(History):
    """The input history, as prompt_toolkit wants it."""

    def __init__(self, path: Path, store: Callable[[str], object] = lambda line: None) -> None:
        super().__init__()
        self._path = path
        self._store = store
        self._writable = True

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):  # storing will say so
            return reversed(input_history.read(self._path))
        return []

    def store_string(self, string: str) -> None:
        try:
            if self._writable:
                self._store(string)
        except OSError as error:
            self._writable = False
            run_in_terminal(partial(notice, f"Cannot save the input history in {self._path}: {error.strerror}."))


def _fits(choice: str, typed: str) -> bool:
    """A hub id is found by any part, as -m finds it."""
    return typed.casefold() in choice.casefold() if "/" in choice else choice.startswith(typed)


class CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if not name.startswith("/"):
            return
        if not space:
            matching = (each for each in COMMANDS.values() if each.name.startswith(name))
            yield from (Completion(each.name, -len(name), display_meta=each.help) for each in matching)
        elif (command := COMMANDS.get(name)) and command.takes_path:
            yield from PathCompleter(expanduser=True).get_completions(Document(argument), complete_event)
        elif command:
            yield from (Completion(word, -len(argument)) for word in command.choices() if _fits(word, argument))


class Editor:
    def __init__(self, loading: Loading, record: Record) -> None:
        self._loading = loading
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def _(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        self._input = create_input()
        self._output = create_output(always_prefer_tty=True)
        if isinstance(self._output, Vt100_Output):
            self._output.enable_cpr = False  # only a toolbar needs it, and not every terminal answers
        self._session: PromptSession[str] = PromptSession(
            [("class:prompt", "> ")],
            history=PrivateHistory(input_history.path(), record.remember_typed)
            if record.autosave
            else InMemoryHistory(),
            key_bindings=keys,
            completer=CommandCompleter(),
            complete_while_typing=Condition(lambda: self._session.default_buffer.text.startswith("/")),
            placeholder=lambda: [("class:placeholder", self._placeholder())],
            prompt_continuation="  ",
            enable_open_in_editor=True,
            enable_suspend=True,
            tempfile_suffix=".md",
            style=Style.from_dict(_STYLE),
            input=self._input,
            output=self._output,
        )

    def _placeholder(self) -> str:
        return "" if self._loading.done else f"{loading_status.text or 'the model is loading'}; type away"

    def read(self) -> str:
        """Raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C or a model that failed to load."""
        try:
            with (
                interrupts.diverted_to(self._abort_soon),
                set_app(self._session.app),  # patch_stdout's thread looks for the prompt in the default session
                create_app_session(self._input, self._output),
                nullcontext() if self._loading.done else patch_stdout(),
            ):
                return self._session.prompt(pre_run=self._begin_watching, handle_sigint=False)
        finally:
            self._output.enable_bracketed_paste()  # what is pasted during a reply is one message too
            self._output.flush()

    def _abort_soon(self) -> None:
        loop = self._session.app.loop
        if loop and not loop.is_closed():
            loop.call_soon_threadsafe(self._abort)

    def _abort(self) -> None:
        app = self._session.app
        if app.is_running and app.future and not app.is_done:
            app.exit(exception=KeyboardInterrupt, style="class:aborting")

    def _begin_watching(self) -> None:
        self._session.app.create_background_task(self._watch())

    async def _watch(self) -> None:
        """Runs once the prompt is drawn, which the loading thread would otherwise hold up."""
        if interrupts.ending:  # that signal came before there was a prompt to end
            self._abort()
            return
        self._loading.start()
        app = self._session.app
        while not self._loading.done:
            await asyncio.sleep(0.1)
            if loading_status.text:
                app.invalidate()
        app.invalidate()
        if self._loading.failed and not app.is_done:
            app.current_buffer.append_to_history()
            app.exit(exception=KeyboardInterrupt)

    def close(self) -> None:
        self._output.disable_bracketed_paste()
        self._output.flush()
