"""A chat's state, and its file: JSON with these fields and a `version`, which is 1."""

import json
import os
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from kvchat.core.errors import KvchatError, UsageError, without_backticks
from kvchat.generation.options import Options
from kvchat.system.storage import write_atomically

VERSION = 1

Messages = list[dict[str, str]]


@dataclass
class Transcript:
    """It needs no model, so it can be read and edited before one is loaded."""

    model: str = ""  # the one that gave the last reply
    system: str | None = None
    messages: Messages = field(default_factory=list)  # user and assistant, in turn
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of Options
    hidden: int = 0  # how many first messages did not fit
    context: int = 0  # in this many tokens

    @property
    def turns(self) -> int:
        return len(self.messages) // 2

    def require_turn(self, verb: str) -> Messages:
        """The messages, if they end with a question and its reply."""
        roles = [message.get("role") for message in self.messages[-2:]]
        if roles != ["user", "assistant"]:
            raise UsageError(f"There is no turn to {verb}. Send a message first.")
        return self.messages

    def undo(self) -> str:
        """Takes back the last turn, and returns its question."""
        question = self.require_turn("undo")[-2]["content"]
        del self.messages[-2:]
        if self.hidden >= len(self.messages):
            self.hidden = 0
        return question

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Transcript":
        try:
            return _parse(Path(path))
        except FileNotFoundError as error:
            raise UsageError(f"There is no file {path}. Check the path.") from error
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:100]
            raise UsageError(f"{path} is damaged ({reason}), and was left as it is. Repair or delete it.") from error

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file whole or not at all, and only with what load() can read."""
        try:
            stored = _as_stored(self)
            _check(stored)
            text = json.dumps({"version": VERSION} | asdict(stored), ensure_ascii=False, indent=1)
        except (ValueError, TypeError, KeyError) as error:
            raise UsageError(f"The conversation cannot be saved: {error}. Correct that first.") from error
        try:
            write_atomically(Path(os.path.realpath(path)), text.encode(errors="backslashreplace"))
        except OSError as error:
            raise KvchatError(f"Cannot write {path}: {error.strerror}. Name another file.") from error


def _as_stored(transcript: Transcript) -> Transcript:
    """The file has a field for the system prompt, and no place for it among the messages."""
    messages = transcript.messages
    if transcript.system is None and messages and messages[0]["role"] == "system":
        transcript = replace(transcript, system=messages[0]["content"], messages=messages[1:])
    if transcript.hidden > len(transcript.messages):  # they were replaced by fewer
        transcript = replace(transcript, hidden=0)
    return transcript


def _parse(path: Path) -> Transcript:
    stored = json.loads(path.read_bytes())
    version = stored["version"]
    if not isinstance(version, int):
        raise TypeError("its version is not a number")
    if version != VERSION:
        raise UsageError(f"{path} has format version {version}; this kvchat reads {VERSION}. Upgrade kvchat.")
    transcript = Transcript(**{each.name: stored[each.name] for each in fields(Transcript)})
    _check(transcript)
    return transcript


def _check(transcript: Transcript) -> None:
    kinds: dict[str, Any] = {"model": str, "system": str | None, "messages": list, "settings": dict}
    for name, value in vars(transcript).items():
        if not isinstance(value, kinds.get(name, int)):
            raise TypeError(f"{name} has the wrong type")
    for index, message in enumerate(transcript.messages):
        role = "assistant" if index % 2 else "user"
        if message != {"role": role, "content": str(message["content"])}:
            raise ValueError(f"message {index + 1} is not a text of the {role}")
    count = len(transcript.messages)
    if count % 2 or transcript.hidden % 2 or not 0 <= transcript.hidden <= count:
        raise ValueError("it has half a turn")
    unknown = transcript.settings.keys() - {option.name for option in fields(Options)}
    if unknown:
        raise ValueError(f"there is no setting {min(unknown)}")
    try:
        Options(**transcript.settings)
    except UsageError as error:
        raise ValueError(without_backticks(error)) from error
