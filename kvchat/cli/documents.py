"""The files that -f or /file names: one file, a folder, or a pattern. Each stands in a fence under its path."""

import glob
import os
from collections.abc import Collection
from pathlib import Path

from kvchat import UsageError
from kvchat.core.attachments import quoted
from kvchat.system.storage import expanded

from .inputs import MAX_CHARACTERS, name_of, read_text
from .output import notice

MAX_FILES = 1000
MAX_NOTICES = 5


def names_one_file(path: Path) -> bool:
    if os.path.lexists(expanded(path)):  # a name may have brackets
        return not _is_folder(path)
    return glob.escape(str(path)) == str(path)


def attachments(path: Path, but: Collection[Path] = ()) -> dict[str, str]:
    """For each file: its label, which is its path as it was typed, and how it stands in the message.

    A folder or a pattern passes over the files in `but`.
    """
    if names_one_file(path):
        return dict([_attachment(name_of(path), expanded(path))])
    found: dict[str, str] = {}
    problems: list[object] = []
    characters = 0
    for name, file in _listing(path, but, problems):
        try:
            if file.is_symlink() or not file.is_file():  # a link may lead outside, or to what is ignored
                raise UsageError(f"{name} is a link, or no plain file. Name it, to have it read.")
            label, text = _attachment(name, file)
        except UsageError as error:
            problems.append(error)
            continue
        found[label] = text
        characters += len(text)
        if characters > MAX_CHARACTERS or len(found) > MAX_FILES:
            limit = f"{MAX_FILES:,} files or {MAX_CHARACTERS:,} characters"
            raise UsageError(f"'{path}' is over the limit of {limit}. Narrow it.")
    for problem in problems[:MAX_NOTICES]:
        notice(f"Left out: {problem}")
    if len(problems) > MAX_NOTICES:
        notice(f"Left out: {len(problems) - MAX_NOTICES:,} more of '{path}'.")
    if not found:
        raise UsageError(f"No text file matches '{path}'. Check it, or name a file that is hidden or that git ignores.")
    return found


def _attachment(name: str, file: Path) -> tuple[str, str]:
    label = os.fsencode(name).decode(errors="replace")
    text = read_text(file)
    if not text.strip():
        raise UsageError(f"{label} is empty. Give a file with some text.")
    return label, quoted(label, text)


def _is_folder(path: Path) -> bool:
    return os.path.isdir(expanded(path))  # noqa: PTH112 (Path's own raises for a name that is too long)


def _listing(path: Path, but: Collection[Path], problems: list[object]) -> list[tuple[str, Path]]:
    """Each file under its name, which is spelled as `path` is. Sorted."""
    from .walking import ANY_DEPTH, matches

    root = next(filter(_is_folder, (path, *path.parents)), path)
    folder = expanded(root).resolve()
    try:
        files = set(matches(folder, path.relative_to(root).parts or (ANY_DEPTH,), problems.append))
    except Exception as error:  # dulwich has many kinds
        raise UsageError(f"Cannot tell what git ignores in '{root}' ({error!r:.200}). Name the files.") from error
    files -= {Path(os.path.realpath(file)) for file in but}
    return sorted(((root / file.relative_to(folder)).as_posix(), file) for file in files)
