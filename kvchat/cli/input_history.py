"""The file of what was typed at the prompt.

Format version 1 is prompt_toolkit's: each line of an entry begins with `+`, and any other line parts two entries.
In the comment before an entry, kvchat notes the turn and the conversation, so that the entry can go with them.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvchat import KvchatError, UsageError
from kvchat.system.storage import data_folder, remove_temporaries_of, write_atomically

from . import saved_chats
from .transcripts import typed_texts

_HEADING = "# kvchat input history, format version 1\n"
_ENTRY = re.compile(r"(?:^\n)?(?:^# (?P<comment>.*)\n)?(?P<lines>(?:^\+.*\n?)+)", re.MULTILINE)
_COMMENT = re.compile(r"(?P<time>.*?)(?:, turn (?P<turn>[0-9]{1,9}) of (?P<conversation>.*))?")
_GIVES_A_TEXT = re.compile(r"/(?:system|file|save|load)\s+(?P<argument>.*)", re.DOTALL)
_OUTLASTS_ITS_TURN = re.compile(r"/(?:system|set|schema|model|strategy|save|load|export)\s")


class Entry(NamedTuple):
    text: str
    time: str
    conversation: str  # its name; empty in the entries of earlier versions
    turn: int  # the one that came next, counted from 1

    def stored(self) -> str:
        place = f", turn {self.turn} of {self.conversation}" if self.conversation else ""
        lines = "".join(f"+{line}\n" for line in self.text.split("\n"))
        return f"\n# {self.time}{place}\n{lines}"


def path() -> Path:
    return data_folder("history")


def read(file: Path) -> list[str]:
    """The oldest first."""
    return [_parsed(found).text for found in _ENTRY.finditer(_content(file))]


def append(text: str, conversation: str, turn: int) -> None:
    entry = Entry(text, str(datetime.now()), conversation, turn)
    path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(), open(path(), "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        heading = "" if file.tell() else _HEADING
        file.write((heading + entry.stored()).encode(errors="replace"))


def rename(old: str, new: str) -> None:
    _rewrite(lambda entry: entry._replace(conversation=new) if entry.conversation == old else entry)


def forget(conversation: str, texts: Collection[str]) -> None:
    """Removes all that was typed in it. `texts` find the lines that are noted under another name or none."""
    _remove(lambda entry: entry.conversation == conversation, texts, {conversation: ()})


def take_back(conversation: str, from_turn: int | None, texts: Collection[str], kept: Collection[str]) -> None:
    """Removes the texts, and what was typed from that turn on. `kept` is what the conversation still has."""

    def is_of_those_turns(entry: Entry) -> bool:
        is_late = entry.conversation == conversation and from_turn is not None and entry.turn >= from_turn
        return is_late and not _OUTLASTS_ITS_TURN.match(entry.text)

    _remove(is_of_those_turns, texts, {conversation: kept})


def _remove(is_chosen: Callable[[Entry], bool], texts: Collection[str], kept: Mapping[str, Collection[str]]) -> None:
    """A line stays while the conversation in which it was typed has its text. `kept` overrules what is saved."""
    gone = {text.strip() for text in texts}

    @cache
    def texts_of(conversation: str) -> set[str]:
        return {text.strip() for text in (kept[conversation] if conversation in kept else _saved_texts(conversation))}

    def unless_removed(entry: Entry) -> Entry | None:
        readings = _readings(entry.text.strip())
        is_removed = (is_chosen(entry) or gone & readings) and not readings & texts_of(entry.conversation)
        return None if is_removed else entry

    _rewrite(unless_removed)


def _saved_texts(conversation: str) -> list[str]:
    with suppress(UsageError):
        return typed_texts(saved_chats.read(conversation))
    return []


def _readings(line: str) -> set[str]:
    """A line is a message, a message after a doubled slash, or a command with its argument."""
    if command := _GIVES_A_TEXT.fullmatch(line):
        return {line, command["argument"], command["argument"].strip("'\"")}
    return {line, line[1:]} if line.startswith("//") else {line}


def _rewrite(change: Callable[[Entry], Entry | None]) -> None:
    def changed(found: re.Match[str]) -> str:
        entry = change(_parsed(found))
        return entry.stored() if entry else ""

    file = Path(os.path.realpath(path()))
    try:
        if not file.is_file():
            return
        with _locked():
            remove_temporaries_of(file)
            before = _content(file)
            after = _ENTRY.sub(changed, before)
            if after != before:
                write_atomically(file, after.encode())
    except OSError as error:
        raise KvchatError(f"Cannot change the input history in {file}: {error.strerror}. Delete that file.") from error


def _content(file: Path) -> str:
    return file.read_bytes().decode(errors="replace")


def _parsed(found: re.Match[str]) -> Entry:
    comment = _COMMENT.fullmatch(found["comment"] or "")
    assert comment
    text = found["lines"][1:].removesuffix("\n").replace("\n+", "\n")
    return Entry(text, comment["time"], comment["conversation"] or "", int(comment["turn"] or 0))


@contextmanager
def _locked() -> Iterator[None]:
    """All chats share the file, and an entry that is appended during a rewrite would be lost."""
    from filelock import FileLock

    with FileLock(data_folder(".history.lock"), mode=0o600):
        yield
