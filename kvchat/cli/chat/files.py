"""Files that come into a chat with /file, and go out with /export."""

import itertools
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat import CacheFullError, Transcript, UsageError
from kvchat.cli.inputs import label_of, read_text
from kvchat.cli.output import inert
from kvchat.core.attachments import quoted
from kvchat.system.storage import write_new

if TYPE_CHECKING:
    from kvchat import Engine


def unquoted(text: str) -> str:
    """A file that is dragged into a terminal arrives quoted as for a shell."""
    if text.startswith(("'", '"')) or "\\ " in text:
        with suppress(ValueError):
            (text,) = shlex.split(text)
    return text


def expanded(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's own raises for an unknown user)


def attachment(typed: str) -> tuple[str, str]:
    """Its label, which is the path as it was typed, and how it stands in the message."""
    path = unquoted(typed)
    label = label_of(Path(path))
    text = read_text(expanded(path))
    if not text.strip():
        raise UsageError(f"{label} is empty. Give a file with some text.")
    return label, quoted(label, text)


def require_room(engine: "Engine", label: str, attachments: list[str]) -> int:
    """Returns the tokens of a message with only these."""
    try:
        ids = engine.encode("\n\n".join(attachments))
    except CacheFullError as error:
        raise CacheFullError(f"{label} is not attached. {error}") from error
    if len(ids) >= engine.strategy.context:
        raise CacheFullError(
            f"{label} is not attached. The message would have {len(ids)} tokens, and the context of "
            f"{engine.strategy.context} must hold a reply too. Shorten it, or raise --context."
        )
    return len(ids)


def unused_path(stem: str) -> Path:
    paths = (Path(f"{stem}-{number}.md" if number > 1 else f"{stem}.md") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def export(transcript: Transcript, path: Path) -> None:
    messages = [{"role": "system", "content": transcript.system}] if transcript.system is not None else []
    messages += transcript.messages
    if path.suffix.lower() == ".json":
        text = json.dumps(messages, ensure_ascii=False, indent=2)
    else:
        text = inert(
            "\n\n".join(f"## {each['role'].title()}\n\n{each['content']}" for each in messages), terminal=False
        )
    try:
        write_new(path, f"{text}\n".encode(errors="backslashreplace"))
    except FileExistsError:
        raise UsageError(f"{path} exists, and was left as it is. Name another file.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
