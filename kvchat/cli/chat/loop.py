"""Reads a line, runs it, and reports what went wrong, until the chat ends."""

import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import typer

from kvchat import KvchatError, ModelError, UsageError
from kvchat.cli.inputs import as_text, read_lines
from kvchat.cli.output import aside, explained, is_dumb, notice

from .commands import EndOfChat, recap, run_line
from .keyboard import kept_through_suspension, keys_held_back, read_plainly
from .session import Session


def run_chat(session: Session, under_torchrun: bool) -> None:
    interactive = bool(sys.stdin and sys.stdin.isatty())
    try:
        status = _run_typed(session, under_torchrun) if interactive else _run_piped(session)
    finally:
        session.leave()
    record = session.record
    # Only a script that named its conversation counts on finding it.
    if not interactive and record.autosave and record.behind and record.claim and not record.claim.named_by_date:
        status = 1
    with suppress(OSError):  # the terminal may have gone
        if interactive and record.autosave and not record.behind and (name := record.name):
            aside(f"Saved. To go on: kvchat chat --resume {shlex.quote(name)}")
    raise typer.Exit(status)


def _run_piped(session: Session) -> int:
    session.loading.wait()
    status = 0
    for _, line in read_lines(None):
        try:
            if isinstance(line, UsageError):
                raise line
            run_line(session, line)
        except EndOfChat:
            break
        except UsageError as error:
            notice(f"Error: {explained(error)}")
            status = 2
    return status


def _run_typed(session: Session, under_torchrun: bool) -> int:
    loading = session.loading
    # A download has progress bars of its own, and a rank's GPU is a setting of the thread that loads.
    if under_torchrun or not loading.on_disk:
        loading.wait()
    aside(f"{Path(loading.model).name} · /help for commands · Ctrl-D to exit")
    recap(session)
    notice("")
    # torchrun passes Ctrl-C on to all ranks, and kills any that go on.
    ending = ["SIGTERM", "SIGHUP", *(["SIGINT"] if under_torchrun else [])]
    leaving = threading.Event()
    with _ending_on(ending, leaving) as received, _prompt(session, catches_sigint=not under_torchrun) as read:
        try:
            _answer_lines(session, read, received, under_torchrun)
        finally:
            leaving.set()
    return 128 + received[0] if received else 0


def _answer_lines(session: Session, read: Callable[[], str], received: list[int], under_torchrun: bool) -> None:
    while not received:
        try:
            if (line := read()).strip():
                _run_and_report(session, line, under_torchrun)
        except (EOFError, EndOfChat):
            break
        except KeyboardInterrupt:
            pass
        except OSError:
            if not received:  # else the terminal has gone
                raise
        if session.loading.failed:
            session.loading.wait()


def _run_and_report(session: Session, line: str, under_torchrun: bool) -> None:
    last = session.last
    try:
        with kept_through_suspension():
            run_line(session, as_text(line, "The message"))
    except KeyboardInterrupt:
        if session.last is last:  # else the status line says so
            aside("Stopped. Up brings the line back.")
    except KvchatError as error:
        if session.loading.failed or (under_torchrun and isinstance(error, ModelError)):  # ranks fall out of step
            raise
        notice(f"Error: {explained(error)}")
    notice("")


@contextmanager
def _prompt(session: Session, catches_sigint: bool) -> Iterator[Callable[[], str]]:
    if is_dumb():
        session.loading.start()
        yield read_plainly
        return
    from .editor import Editor

    editor = Editor(session.loading, session.record.autosave, catches_sigint)
    try:
        with keys_held_back():
            yield editor.read
    finally:
        with suppress(OSError):
            editor.close()


@contextmanager
def _ending_on(names: list[str], leaving: threading.Event) -> Iterator[list[int]]:
    """A closed window or `kill` stops the reply as Ctrl-C does, which leaves the cache fit to be saved."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        if leaving.is_set():  # the terminal is being restored
            return
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if len(received) == 1:
            signal.raise_signal(signal.SIGINT)

    with ExitStack() as stack:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield received
