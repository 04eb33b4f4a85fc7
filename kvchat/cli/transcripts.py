"""Saved conversations on disk: their names, their format (version 1), and who may write each."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from kvchat.core.errors import KvchatError, UsageError, suggestion
from kvchat.generation.options import Options
from kvchat.system.storage import data_folder, leftovers, write_atomically

VERSION = 1
_NAME = re.compile(r"\w([\w .-]*[\w-])?")
_MOST_NAME_BYTES = 120


@dataclass
class Transcript:
    model: str = ""
    system: str | None = None
    messages: list[dict[str, str]] = field(default_factory=list)  # user and assistant, in turn
    settings: dict[str, Any] = field(default_factory=dict)  # what /set has changed
    hidden: int = 0  # how many first messages did not fit
    context: int = 0  # in this many tokens

    @property
    def turns(self) -> int:
        return len(self.messages) // 2


def folder() -> Path:
    return data_folder("conversations")


def path_of(name: str) -> Path:
    if not _NAME.fullmatch(name) or len(name.encode()) > _MOST_NAME_BYTES:
        raise UsageError(f"{name[:60]!r} cannot name a conversation. Use a few letters, digits, spaces and . - _.")
    return folder() / f"{name}.json"


def cache_path_of(name: str) -> Path:
    return path_of(name).with_suffix(".safetensors")


def modified(path: Path) -> float:
    with suppress(OSError):  # another process may have deleted it
        return path.stat().st_mtime
    return 0


def names() -> list[str]:
    """The latest first."""
    paths = sorted(folder().glob("*.json"), key=modified, reverse=True)
    return [path.stem for path in paths if _NAME.fullmatch(path.stem)]


def latest_name() -> str:
    if not (saved := names()):
        raise UsageError("There is no saved conversation yet. Start one without --resume.")
    return saved[0]


def require_saved(name: str) -> Path:
    if not (path := path_of(name)).exists():
        hint = suggestion(name, names(), "`kvchat conversations` lists them.")
        raise UsageError(f"No conversation is saved as {name}. {hint}")
    return path


def read(name: str) -> Transcript:
    path = require_saved(name)
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["version"]) != VERSION:
            if not isinstance(version, int):
                raise TypeError("its version is not a number")
            raise UsageError(f"{path} has format version {version}; this kvchat reads {VERSION}. Upgrade kvchat.")
        return _checked(Transcript(**{each.name: stored[each.name] for each in fields(Transcript)}))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except UsageError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:100]
        raise UsageError(f"{path} is damaged ({reason}), and was left as it is. Repair or delete it.") from error


def _checked(transcript: Transcript) -> Transcript:
    kinds: dict[str, Any] = {"model": str, "system": str | None, "messages": list, "settings": dict}
    for name, value in vars(transcript).items():
        if not isinstance(value, kinds.get(name, int)):
            raise TypeError(f"{name} has the wrong type")
    for index, message in enumerate(transcript.messages):
        role = "assistant" if index % 2 else "user"
        if message != {"role": role, "content": str(message["content"])}:
            raise ValueError(f"message {index + 1} is not a text of the {role}")
    if len(transcript.messages) % 2 or transcript.hidden % 2 or not 0 <= transcript.hidden <= len(transcript.messages):
        raise ValueError("it has half a turn")
    if unknown := transcript.settings.keys() - {option.name for option in fields(Options)}:
        raise ValueError(f"there is no setting {min(unknown)}")
    try:
        Options(**transcript.settings)
    except UsageError as error:
        raise ValueError(str(error)) from error
    return transcript


@contextmanager
def _explained(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KvchatError(f"Cannot {action} the conversation in {folder()}: {error.strerror}. {remedy}") from error


_CANNOT_SAVE = "save", "Make room, set KVCHAT_HOME, or use --no-save."


class InUseError(UsageError):
    pass


class Claim:
    """The sole right to write one conversation. The system takes it back if the process dies."""

    def __init__(self, name: str) -> None:
        from filelock import FileLock, Timeout

        self.name, self.path, self.cache_path = name, path_of(name), cache_path_of(name)
        with _explained(*_CANNOT_SAVE):
            for each in (folder().parent, folder(), folder() / ".locks"):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = FileLock(folder() / ".locks" / name, mode=0o600)
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise InUseError(f"{name} is open in another chat. Close that one first.") from None
            for stale in (*leftovers(self.path), *leftovers(self.cache_path)):
                stale.unlink(missing_ok=True)

    @classmethod
    def new(cls, name: str) -> "Claim":
        claim = cls(name)
        if claim.path.exists():
            claim.release()
            raise InUseError(f"A conversation is already saved as {name}. Choose another name, resume it or delete it.")
        return claim

    @classmethod
    def like(cls, name: str | None) -> "Claim":
        """A new one, numbered if need be. None is the date and time."""
        stem = name or datetime.now().strftime("%Y-%m-%d-%H%M")
        stem, numbers = stem.encode()[: _MOST_NAME_BYTES - 6].decode(errors="ignore"), count(2 if name else 1)
        while True:
            with suppress(InUseError):
                return cls.new(f"{stem}-{number}" if (number := next(numbers)) > 1 else stem)

    @property
    def named_by_date(self) -> bool:
        return bool(re.fullmatch(r"\d{4}-\d\d-\d\d-\d{4}(-\d+)*", self.name))

    def write(self, transcript: Transcript) -> None:
        text = json.dumps({"version": VERSION} | asdict(transcript), ensure_ascii=False, indent=1)
        with _explained(*_CANNOT_SAVE):
            write_atomically(self.path, text.encode(errors="backslashreplace"))

    def delete(self) -> None:
        with _explained("delete", "Check its permissions."):
            self.cache_path.unlink(missing_ok=True)
            self.path.unlink(missing_ok=True)

    def release(self) -> None:
        self._lock.release()
