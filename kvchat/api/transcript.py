"""A chat's state, and its file: JSON with these fields and a `version`."""

import json
import os
import zlib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from kvchat.core.attachments import is_quoted_in
from kvchat.core.errors import KvchatError, UsageError
from kvchat.core.naming import spelled
from kvchat.generation.options import DECLARED, Options
from kvchat.system.storage import may_replace, write_atomically

from .settings import Settings

VERSION = 2
_MODEL_SETTINGS = {"strategy": str, "quantize": str, "kv_dtype": str, "context": int, "template_flags": str}
MAX_OVERFLOWS = 8  # undoing further back than these only means finding a new cut

Messages = list[dict[str, Any]]


class Overflow(NamedTuple):
    """A moment at which old turns left the model's view. It stands while the texts up to then are unchanged."""

    hidden: int  # how many first messages did not fit
    context: int  # the context's size at that time, in tokens
    texts: int  # how many texts there were: the system prompt, and the messages up to the question that did not fit
    checksum: int  # of those texts


@dataclass
class Transcript:
    """It needs no model, so it can be read and edited before one is loaded."""

    model: str = ""  # the one that gave the last reply
    system: str | None = None
    messages: Messages = field(default_factory=list)  # user and assistant, in turn
    settings: dict[str, Any] = field(default_factory=dict)  # arguments of Options
    overflows: list[Overflow] = field(default_factory=list)  # the oldest first
    reply_ids: list[int] = field(default_factory=list)  # the last reply's tokens, from which it is continued
    # What `kvchat chat` keeps here:
    files: list[str] = field(default_factory=list)  # the labels of files that were put into messages
    model_settings: dict[str, Any] = field(default_factory=dict)  # the model flags of the last reply
    automatic_name: str = ""  # if kvchat chose one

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
        """Takes back the last turn, and returns its question. No field keeps anything of it."""
        question: str = self.require_turn("undo")[-2]["content"]
        del self.messages[-2:]
        self.reply_ids = []
        self.overflows = self.standing_overflows()  # a checksum gives a short secret away
        self.drop_unused_files()
        return question

    def drop_unused_files(self) -> None:
        self.files = self.files_in(self.messages) if self.files else []

    def files_in(self, messages: Messages) -> list[str]:
        questions = [str(message["content"]) for message in messages if message["role"] == "user"]
        return [label for label in self.files if any(is_quoted_in(question, label) for question in questions)]

    def options(self) -> Options:
        unknown = self.settings.keys() - DECLARED.keys()
        if unknown:
            raise UsageError(f"There is no setting {min(unknown)!r:.40}. Use the names of kvchat.Options.")
        return Options(**self.settings)

    # What the model no longer sees.

    @property
    def hidden(self) -> int:
        """How many first messages do not fit."""
        standing = self.standing_overflows()
        return standing[-1].hidden if standing else 0

    def standing_overflows(self) -> list[Overflow]:
        """The overflows that still apply. An undo or an edit of earlier texts cancels one."""
        standing = self.overflows[-MAX_OVERFLOWS:]
        while standing and _checksum(self._texts()[: standing[-1].texts]) != standing[-1].checksum:
            standing.pop()
        return standing

    def overflow(self, hidden: int, context: int) -> Overflow:
        """Describes an overflow that happens at the last message."""
        return Overflow(hidden, context, self.text_count, _checksum(self._texts()))

    @property
    def text_count(self) -> int:
        return len(self.messages) + (self.system is not None)

    def _texts(self) -> list[str]:
        texts = [str(message.get("content")) for message in self.messages]
        return texts if self.system is None else [str(self.system), *texts]

    # The file.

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
        """Replaces no file but a conversation: whole or not at all, and only with what load() can read."""
        try:
            stored = _as_stored(self)
            _check(stored)
            # `indent` would take an encoder that is ten times as slow.
            text = json.dumps({"version": VERSION} | vars(stored), ensure_ascii=False, separators=(",\n", ": "))
        except (ValueError, TypeError, KeyError) as error:
            raise UsageError(f"The conversation cannot be saved: {error}. Correct that first.") from error
        try:
            if not may_replace(Path(path), _is_conversation):
                raise UsageError(f"{path} is not a conversation, and was left as it is. Name another file.")
            write_atomically(Path(os.path.realpath(path)), text.encode(errors="backslashreplace"))
        except OSError as error:
            raise KvchatError(f"Cannot write {path}: {error.strerror}. Name another file.") from error


def _checksum(texts: list[str]) -> int:
    return zlib.crc32("\0".join(texts).encode(errors="surrogatepass"))


def _is_conversation(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(f'{{"version": {VERSION},\n"model": '.encode()):  # as save() begins it
        return True
    try:
        Transcript.load(path)
    except UsageError:
        return False
    return True


def _as_stored(transcript: Transcript) -> Transcript:
    """The file has a field for the system prompt, and no place for it among the messages."""
    messages = transcript.messages
    if transcript.system is None and messages and messages[0]["role"] == "system":
        return replace(transcript, system=messages[0]["content"], messages=messages[1:])
    return transcript


def _parse(path: Path) -> Transcript:
    stored = json.loads(path.read_bytes())
    version = stored["version"]
    if not isinstance(version, int):
        raise TypeError("its version is not a number")
    if version not in (1, VERSION):
        raise UsageError(f"{path} has format version {version}; this kvchat reads up to {VERSION}. Upgrade kvchat.")
    transcript = _from_version_1(stored) if version == 1 else _from_fields(stored)
    _check(transcript)
    return transcript


def _from_fields(stored: dict[str, Any]) -> Transcript:
    transcript = Transcript(**{each.name: stored[each.name] for each in fields(Transcript)})
    transcript.overflows = [Overflow(*each) for each in transcript.overflows]
    return transcript


def _from_version_1(stored: dict[str, Any]) -> Transcript:
    """Version 1 has one `hidden` and `context`, which count as an overflow at its last question."""
    transcript = Transcript(stored["model"], stored["system"], stored["messages"], stored["settings"])
    _check(transcript)
    hidden = stored["hidden"]
    if not 0 <= hidden <= len(transcript.messages):
        raise ValueError("it hides more messages than it has")
    if 0 < hidden < len(transcript.messages):
        until_last_question = replace(transcript, messages=transcript.messages[:-1])
        transcript.overflows.append(until_last_question.overflow(hidden, stored["context"]))
    return transcript


def _check(transcript: Transcript) -> None:
    kinds: dict[str, Any] = {name: type(value) for name, value in vars(Transcript()).items()}
    kinds["system"] = str | None
    for name, value in vars(transcript).items():
        if not isinstance(value, kinds[name]):
            raise TypeError(f"{name} has the wrong type")
    if not all(isinstance(token, int) and 0 <= token < 2**31 for token in transcript.reply_ids):
        raise TypeError("reply_ids has the wrong type")
    if not all(isinstance(label, str) for label in transcript.files):
        raise TypeError("files has the wrong type")
    for name, value in transcript.model_settings.items():
        if not isinstance(value, _MODEL_SETTINGS.get(name, ())):
            raise TypeError(f"the model setting {name} is unknown or has the wrong type")
    for index, message in enumerate(transcript.messages):
        role = "assistant" if index % 2 else "user"
        if message["role"] != role or not isinstance(message["content"], str) or len(message) != 2:
            raise ValueError(f"message {index + 1} is not a text of the {role}")
    if len(transcript.messages) % 2:
        raise ValueError("it has half a turn")
    for overflow in transcript.overflows:
        if not all(isinstance(number, int) for number in overflow):
            raise TypeError("an overflow has the wrong type")
    for overflow in transcript.standing_overflows():
        if overflow.hidden % 2 or not 0 <= overflow.hidden < min(overflow.texts, len(transcript.messages)):
            raise ValueError("it hides half a turn, or more than it has")
    try:
        transcript.options()
        Settings(**{name: value for name, value in transcript.model_settings.items() if name != "template_flags"})
    except UsageError as error:
        raise ValueError(spelled(error)) from error
