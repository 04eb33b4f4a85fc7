"""`--output`: a file that gets each row's answer once and in order, however often its run is stopped.

Its record is a hidden folder beside it (version 1), which holds no text once all rows are in the file:

    command    JSON: the version, and a digest of each setting that shapes the answers
    rows       an entry for each row in the file: a digest of the row, and the size, checksum and outcome of its text
    waiting/N  the entry and the text of row N, until all earlier rows are in the file

A row goes to `waiting`, then to `rows`, then to the file, and only then leaves `waiting`. So a kill loses none.
"""

import hashlib
import json
import os
import shutil
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvchat import KvchatError, UsageError
from kvchat.core.naming import argument, naming
from kvchat.system.interrupts import uninterrupted
from kvchat.system.storage import write_atomically

VERSION = 1
_ENTRY = struct.Struct("<16sQIB")
_REMEDY = "It was left as it is. Name another file, or delete it."


class Outcome(IntEnum):
    """The highest of a row's samples counts."""

    WHOLE = 0
    CUT_OFF = 1
    CUT_SHORT = 2  # and so it need not obey its constraint
    FAILED = 3


class _Entry(NamedTuple):
    key: bytes
    size: int
    checksum: int
    outcome: int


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
    """Ask has_answer() of each row in turn, and add() the others in any order."""

    def __init__(self, path: Path, command: Mapping[str, object], stack: ExitStack) -> None:
        self._name = path
        self._path = Path(os.path.realpath(path))
        self._record = self._path.parent / f".{self._path.name}.kvchat"
        self._waiting = self._record / "waiting"
        self._asked = 0
        self._lacking: set[int] = set()  # rows that were asked about, and are still to be added
        self.settled_rows = 0  # the first rows, which are in the file for good
        self._settled_size = 0
        self.outcomes: Counter[int] = Counter()  # of those
        with self._explained():
            self._lock(stack)
            self._take_up({name: key_of(value).hex() for name, value in command.items()})
            self._file = stack.enter_context(_appending(self._path))
            self._entries = stack.enter_context(_appending(self._record / "rows"))
            self.stored_rows = self._count_stored_rows()  # by earlier runs

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"Cannot write {self._name}: {error.strerror}."
            raise KvchatError(f"{problem} Once that is mended, the same command goes on where it stopped.") from error

    def refusal(self, problem: str) -> UsageError:
        return UsageError(naming("{} {}. {}", self._name, problem, _REMEDY))

    # Taking up.

    @property
    def _has_content(self) -> bool:
        return self._path.exists() and self._path.stat().st_size > 0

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
        (self._record / "rows").unlink(missing_ok=True)
        shutil.rmtree(self._waiting, ignore_errors=True)
        write_atomically(path, json.dumps({"version": VERSION} | command).encode())

    def _count_stored_rows(self) -> int:
        """Only whole ones. A kill may have cut off the last."""
        self._file.seek(0)
        row = 0
        while entry := self._stored_entry(row):
            text = self._file.read(entry.size)
            if len(text) < entry.size and self._is_cut_off(row, text):
                return row
            if zlib.crc32(text) != entry.checksum:
                break
            row += 1
        if entry or self._file.read(1):
            raise self.refusal("has been edited since it was written")
        return row

    def _is_cut_off(self, row: int, text: bytes) -> bool:
        """Else the file's end was edited. If the row no longer waits, the two look alike but for a final line break."""
        waiting = self._waiting_row(row)
        return waiting[1].startswith(text) if waiting else not text.endswith(b"\n")

    def _stored_entry(self, row: int) -> _Entry | None:
        self._entries.seek(row * _ENTRY.size)
        packed = self._entries.read(_ENTRY.size)
        return _Entry(*_ENTRY.unpack(packed)) if len(packed) == _ENTRY.size else None

    def _waiting_row(self, row: int) -> tuple[_Entry, bytes] | None:
        with suppress(FileNotFoundError, struct.error):
            content = (self._waiting / str(row)).read_bytes()
            entry = _Entry(*_ENTRY.unpack_from(content))
            text = content[_ENTRY.size :]
            if (len(text), zlib.crc32(text)) == (entry.size, entry.checksum):  # else its writer was killed
                return entry, text
        return None

    def has_answer(self, key: bytes) -> bool:
        """Of the next row. One that failed has none, and may have been corrected since."""
        row = self._asked
        self._asked += 1
        with self._explained():
            stored = self._stored_entry(row) if row < self.stored_rows else None
            waiting = self._waiting_row(row)
        if stored and stored.outcome != Outcome.FAILED:
            if stored.key != key:
                raise self.refusal(f"has another prompt's answer in place {row + 1}: the argument or a file differs")
            return True
        if waiting and waiting[0].key == key and waiting[0].outcome != Outcome.FAILED:
            return True
        self._lacking.add(row)
        return False

    # Writing.

    def add(self, row: int, key: bytes, text: bytes, outcome: Outcome) -> None:
        with self._explained(), uninterrupted():
            self._set_aside(row, _Entry(key, len(text), zlib.crc32(text), outcome), text)
            self._lacking.remove(row)
            self._settle()

    def finish(self) -> None:
        """After the last row."""
        with self._explained(), uninterrupted():
            self._settle()
            self._cut_back()
            os.fsync(self._file.fileno())
            os.fsync(self._entries.fileno())
            shutil.rmtree(self._waiting, ignore_errors=True)

    def _set_aside(self, row: int, entry: _Entry, text: bytes) -> None:
        self._waiting.mkdir(exist_ok=True)
        (self._waiting / str(row)).write_bytes(_ENTRY.pack(*entry) + text)

    def _settle(self) -> None:
        """Takes in the rows that follow, up to the first that is lacking."""
        while self.settled_rows < self._asked and self.settled_rows not in self._lacking:
            row = self.settled_rows
            stored = self._stored_entry(row) if row < self.stored_rows else None
            waiting = self._waiting_row(row)
            if waiting and waiting[0] != stored and (stored is None or stored.outcome == Outcome.FAILED):
                self._cut_back()
                self._append(*waiting)
                stored = waiting[0]
            assert stored
            (self._waiting / str(row)).unlink(missing_ok=True)
            self.settled_rows += 1
            self._settled_size += stored.size
            self.outcomes[stored.outcome] += 1

    def _cut_back(self) -> None:
        """To the settled rows. The answers after a row that had failed wait again."""
        self._file.seek(self._settled_size)
        for row in range(self.settled_rows, self.stored_rows):
            entry = self._stored_entry(row)
            assert entry
            text = self._file.read(entry.size)
            if entry.outcome != Outcome.FAILED:
                self._set_aside(row, entry, text)
        self.stored_rows = min(self.stored_rows, self.settled_rows)
        self._file.truncate(self._settled_size)
        self._entries.truncate(self.settled_rows * _ENTRY.size)

    def _append(self, entry: _Entry, text: bytes) -> None:
        for file, content in ((self._entries, _ENTRY.pack(*entry)), (self._file, text)):
            file.write(content)
            file.flush()
