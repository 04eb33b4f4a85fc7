"""`--output`: a file that gets each row's answer once and in order, however often its run is stopped.

Its record is a hidden folder beside it (version 1):

    command   JSON: the version, and a digest of each setting that shapes the answers
    rows      an entry for each row in the file: its digest and line, and the size, checksum and outcome of its text
    waiting/  a file with the entry and the text of each row that has to wait for an earlier one

A row goes to `waiting`, then to `rows`, then to the file, and only then leaves `waiting`. So a kill loses none.
"""

import hashlib
import json
import os
import re
import shutil
import struct
import uuid
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvchat import KvchatError, UsageError
from kvchat.core.naming import argument, naming
from kvchat.system.interrupts import uninterrupted
from kvchat.system.storage import write_atomically

from .output import notice

VERSION = 1
_ENTRY = struct.Struct("<16sQQIB")


class Outcome(IntEnum):
    """The highest of a row's samples counts."""

    WHOLE = 0
    CUT_OFF = 1
    CUT_SHORT = 2  # and so it need not obey its constraint
    FAILED = 3


class _Entry(NamedTuple):
    key: bytes
    line: int  # the one that its text names, or 0
    size: int
    checksum: int
    outcome: int

    @classmethod
    def of(cls, key: bytes, line: int, text: bytes, outcome: int) -> "_Entry":
        return cls(key, line, len(text), zlib.crc32(text), outcome)

    def describes(self, text: bytes) -> bool:
        return (self.size, self.checksum) == (len(text), zlib.crc32(text))


class _Stored(NamedTuple):
    """An answer that an earlier run has left in the file."""

    entry: _Entry
    offset: int


def _read_waiting(path: Path) -> tuple[_Entry, bytes]:
    content = path.read_bytes()
    return _Entry(*_ENTRY.unpack_from(content.ljust(_ENTRY.size))), content[_ENTRY.size :]


def _renumbered(text: bytes, line: int) -> bytes:
    return re.sub(rb'(?m)^\{"line": \d+', b'{"line": %d' % line, text)


def key_of(content: object) -> bytes:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).digest()[:16]


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    file = path.open("a+b")
    try:
        yield file
    finally:
        with suppress(OSError):  # closing repeats a write that has failed, and has been reported
            file.close()


class OutputFile:
    """Ask has_answer() of each row in turn. Once no answer is `unclaimed`, add() the other rows in any order."""

    def __init__(self, path: Path, command: Mapping[str, object], stack: ExitStack) -> None:
        self._name = path
        self._path = Path(os.path.realpath(path))
        self._record = self._path.parent / f".{self._path.name}.kvchat"
        self._waiting = self._record / "waiting"
        # By row, of those that were asked about and are not settled.
        self._lines: dict[int, int] = {}
        self._in_file: dict[int, _Stored] = {}
        self._set_aside: dict[int, Path] = {}
        self._settled_size = 0
        self.outcomes: Counter[int] = Counter()  # of the first rows, which are settled: in the file for good
        with self._explained():
            self._lock(stack)
            self._take_up({name: key_of(value).hex() for name, value in command.items()})
            self._file = stack.enter_context(_appending(self._path))
            self._entries = stack.enter_context(_appending(self._record / "rows"))
            self._early = self._waiting_rows()
            self.unclaimed = deque(each for each in self._stored_rows() if each.entry.outcome != Outcome.FAILED)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Cannot write {self._name}: {error.strerror}."
            raise KvchatError(f"{problem} Once that is mended, the same command goes on where it stopped.") from error

    def refusal(self, problem: str) -> UsageError:
        return UsageError(naming("{} {}. It was left as it is. Name another file, or delete it.", self._name, problem))

    # Taking up.

    @property
    def _has_content(self) -> bool:
        return self._path.exists() and (self._path.stat().st_size > 0 or any(self._waiting.glob("*")))

    def _lock(self, stack: ExitStack) -> None:
        from filelock import FileLock, Timeout

        if str(self._name) == "-" or (self._name.exists() and not self._name.is_file()):
            raise UsageError(f"--output takes a file, and {self._name} is none. Without it, answers go to stdout.")
        if not self._path.parent.is_dir():
            raise UsageError(f"There is no folder {self._name.parent} for --output. Create it first.")
        if self._has_content and not self._record.is_dir():
            raise self.refusal(f"was written by another command, or has lost its {self._record.name}")
        self._record.mkdir(mode=0o700, exist_ok=True)
        try:
            stack.enter_context(FileLock(self._record / "lock", blocking=False))
        except Timeout:
            raise UsageError(f"Another run is writing {self._name}. Wait for it, or name another file.") from None

    def _take_up(self, command: dict[str, str]) -> None:
        path = self._record / "command"
        stored = {}
        with suppress(OSError, ValueError, TypeError):
            stored = dict(json.loads(path.read_bytes()))
        is_known = stored.get("version") == VERSION
        differing = [argument(name) for name, digest in command.items() if stored.get(name, digest) != digest]
        if is_known and not differing and self._path.exists():
            return
        if self._has_content:
            other = naming("with another {}", differing[0]) if is_known else "by another command"
            raise self.refusal(naming("was written {}", other))
        shutil.rmtree(self._waiting, ignore_errors=True)
        for name in ("rows", "cut-off"):
            (self._record / name).unlink(missing_ok=True)
        write_atomically(path, json.dumps({"version": VERSION} | command).encode())

    def _stored_rows(self) -> Iterator[_Stored]:
        """Only whole ones. The last may have been cut off."""
        self._file.seek(0)
        self._entries.seek(0)
        row = 0
        while len(packed := self._entries.read(_ENTRY.size)) == _ENTRY.size:
            stored = _Stored(_Entry(*_ENTRY.unpack(packed)), self._file.tell())
            text = self._file.read(stored.entry.size)
            if len(text) < stored.entry.size and self._takes_as_cut_off(row, stored.entry, text):
                return
            if not stored.entry.describes(text):
                raise self.refusal("has been edited since it was written")
            yield stored
            row += 1
        if self._file.read(1):
            raise self.refusal("has been added to since it was written")

    def _takes_as_cut_off(self, row: int, entry: _Entry, text: bytes) -> bool:
        """After a kill, the row still waits. After a power cut it may not, and then it looks like an edit."""
        waiting = (_read_waiting(path)[1] for path in self._early.get(entry.key, ()))
        if not text or any(_renumbered(whole, entry.line).startswith(text) for whole in waiting):
            return True
        if not row or text.endswith(b"\n"):
            return False
        (self._record / "cut-off").write_bytes(text)
        notice(f"{self._name} ends within a row, which is answered again. {self._record.name}/cut-off has that part.")
        return True

    def _waiting_rows(self) -> defaultdict[bytes, list[Path]]:
        """By key: the answers that earlier runs had finished."""
        found = defaultdict(list)
        for path in self._waiting.glob("*"):
            entry, text = _read_waiting(path)
            if entry.describes(text) and entry.outcome != Outcome.FAILED:  # a writer may have been killed
                found[entry.key].append(path)
        return found

    @property
    def unclaimed_waiting(self) -> int:
        return sum(map(len, self._early.values()))

    def has_answer(self, key: bytes, line: int) -> bool:
        """Of the next row. Rows may have been added since, and those that failed corrected or removed."""
        row = self.outcomes.total() + len(self._lines)
        self._lines[row] = line
        if self.unclaimed and self.unclaimed[0].entry.key == key:
            self._in_file[row] = self.unclaimed.popleft()
        elif self._early.get(key):
            self._set_aside[row] = self._early[key].pop()
        return row in self._in_file or row in self._set_aside

    # Writing.

    def add(self, row: int, key: bytes, text: bytes, outcome: Outcome) -> None:
        with self._explained(), uninterrupted():
            self._put_aside(row, _Entry.of(key, self._lines[row], text, outcome), text)
            self._settle()

    def finish(self) -> None:
        """After the last row."""
        with self._explained(), uninterrupted():
            self._settle()
            self._cut_back()
            os.fsync(self._file.fileno())
            os.fsync(self._entries.fileno())
            shutil.rmtree(self._waiting, ignore_errors=True)

    def _put_aside(self, row: int, entry: _Entry, text: bytes) -> None:
        self._waiting.mkdir(exist_ok=True)
        self._set_aside[row] = self._waiting / uuid.uuid4().hex
        self._set_aside[row].write_bytes(_ENTRY.pack(*entry) + text)

    def _settle(self) -> None:
        """Takes in the rows that follow, up to the first that is lacking."""
        while (row := self.outcomes.total()) in self._in_file or row in self._set_aside:
            line = self._lines.pop(row)
            stored = self._in_file.get(row)
            if stored and (stored.offset, stored.entry.line) == (self._settled_size, line):
                entry = self._in_file.pop(row).entry
            else:
                self._cut_back()
                path = self._set_aside.pop(row)
                entry, text = _read_waiting(path)
                if entry.line != line:  # rows above it have come or gone
                    text = _renumbered(text, line)
                    entry = _Entry.of(entry.key, line, text, entry.outcome)
                self._append(entry, text)
                path.unlink()
            self._settled_size += entry.size
            self.outcomes[entry.outcome] += 1

    def _cut_back(self) -> None:
        """To the settled rows. The answers after them wait again."""
        for row, (entry, offset) in self._in_file.items():
            self._file.seek(offset)
            self._put_aside(row, entry, self._file.read(entry.size))
        self._in_file = {}
        self._file.truncate(self._settled_size)
        self._entries.truncate(self.outcomes.total() * _ENTRY.size)

    def _append(self, entry: _Entry, text: bytes) -> None:
        for file, content in ((self._entries, _ENTRY.pack(*entry)), (self._file, text)):
            file.write(content)
            file.flush()
