"""Files that come into a chat with /file, and go out with /export."""

import itertools
import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat import CacheFullError, Transcript, UsageError
from kvchat.cli.inputs import read_text
from kvchat.cli.output import inert

if TYPE_CHECKING:
    from kvchat import Engine


def typed_path(text: str) -> Path:
    """A file that is dragged into a terminal arrives quoted as for a shell."""
    if text.startswith(("'", '"')) or "\\ " in text:
        with suppress(ValueError):
            (text,) = shlex.split(text)
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's own raises for an unknown user)


def quoted(path: Path) -> str:
    text = read_text(path)
    if not text.strip():
        raise UsageError(f"{path} is empty. Give a file with some text.")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{path.name}:\n{fence}\n{text}\n{fence}"


def require_room(engine: "Engine", path: Path, attachments: list[str]) -> int:
    """Returns the tokens of a message with only these."""
    try:
        ids = engine.encode("\n\n".join(attachments))
    except CacheFullError as error:
        raise CacheFullError(f"{path.name} is not attached. {error}") from error
    if len(ids) >= engine.strategy.context:
        raise CacheFullError(
            f"{path.name} is not attached. The message would have {len(ids)} tokens, and the context of "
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
        with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text + "\n")
    except FileExistsError:
        raise UsageError(f"{path} exists, and was left as it is. Name another file.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
