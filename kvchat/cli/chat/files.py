"""Files that come into a chat with /file, and go out with /export."""

import glob
import itertools
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat import CacheFullError, Transcript, UsageError
from kvchat.cli.inputs import MAX_CHARACTERS, label_of, read_text
from kvchat.cli.output import inert, notice
from kvchat.cli.transcripts import all_messages, as_markdown
from kvchat.core.attachments import quoted
from kvchat.core.naming import naming
from kvchat.system.storage import write_new

if TYPE_CHECKING:
    from kvchat import Engine

MAX_MATCHES = 1000


def unquoted(text: str) -> str:
    """A file that is dragged into a terminal arrives quoted as for a shell."""
    if text.startswith(("'", '"')) or "\\ " in text:
        with suppress(ValueError):
            (text,) = shlex.split(text)
    return text


def expanded(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's own raises for an unknown user)


def json_or_path(text: str) -> str:
    return text if text.startswith(("{", "[")) else str(expanded(unquoted(text)))


def attachments(typed: str) -> dict[str, str]:
    """For each file: its label, which is the path as it was typed, and how it stands in the message."""
    path = unquoted(typed)
    if glob.escape(path) == path or os.path.lexists(expanded(path)):  # a name may have brackets
        return dict([_attachment(path)])
    found: dict[str, str] = {}
    characters = 0
    for match in _matches(path):
        try:
            label, text = _attachment(match)
        except UsageError as error:
            notice(f"Left out: {error}")
            continue
        found[label] = text
        characters += len(text)
        if characters > MAX_CHARACTERS:
            raise UsageError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters. Narrow it.")
    if not found:
        raise UsageError(f"No text file matches {path}. Check the pattern.")
    return found


def _matches(pattern: str) -> list[str]:
    """Sorted, and spelled as the pattern is. As in a shell, a star passes over hidden files."""
    home, slash, rest = pattern.partition("/")
    if not (home.startswith("~") and slash):
        home, slash, rest = "", "", pattern
    found = glob.iglob(rest, root_dir=expanded(home), recursive=True)  # noqa: PTH207 (Path's finds hidden files)
    paths = (home + slash + path for path in found)
    files = list(itertools.islice((path for path in paths if expanded(path).is_file()), MAX_MATCHES + 1))
    if len(files) > MAX_MATCHES:
        raise UsageError(f"{pattern} matches over {MAX_MATCHES:,} files, which is the limit. Narrow it.")
    # Links may lead to one file by several paths. The shortest is the last to be stored.
    by_target = {expanded(path).resolve(): path for path in sorted(files, key=lambda path: (-len(path), path))}
    return sorted(by_target.values())


def _attachment(path: str) -> tuple[str, str]:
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
        raise CacheFullError(naming("{} is not attached. {}", label, error)) from error
    if len(ids) >= engine.strategy.max_text_tokens:
        raise CacheFullError(
            f"{label} is not attached. The message would have {len(ids)} tokens, and the context of "
            f"{engine.strategy.context} must hold a reply too. Shorten it, or raise --context."
        )
    return len(ids)


def unused_path(stem: str) -> Path:
    paths = (Path(f"{stem}-{number}.md" if number > 1 else f"{stem}.md") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def export(transcript: Transcript, path: Path) -> None:
    if path.suffix.lower() == ".json":
        text = json.dumps(all_messages(transcript), ensure_ascii=False, indent=2)
    else:
        text = inert(as_markdown(transcript), terminal=False)
    try:
        write_new(path, f"{text}\n".encode(errors="backslashreplace"))
    except FileExistsError:
        raise UsageError(f"{path} exists, and was left as it is. Name another file.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file.") from error
