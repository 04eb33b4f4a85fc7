"""The files that -f or /file names: one file, a folder, or a pattern. Each stands in a fence under its path."""

import glob
import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat import UsageError
from kvchat.core.attachments import quoted

from .inputs import MAX_CHARACTERS, label_of, read_text
from .output import notice

if TYPE_CHECKING:
    from ignore import Walk

MAX_FILES = 1000
MAX_NOTICES = 5


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def names_one_file(path: Path) -> bool:
    if os.path.lexists(expanded(path)):  # a name may have brackets
        return not os.path.isdir(expanded(path))  # noqa: PTH112 (reading it says what is wrong)
    return not _is_pattern(str(path))


def attachments(path: Path, but: Collection[Path] = ()) -> dict[str, str]:
    """For each file: its label, which is its path as it was typed, and how it stands in the message.

    A folder or a pattern passes over the files in `but`.
    """
    if names_one_file(path):
        return dict([_attachment(path)])
    found: dict[str, str] = {}
    problems: list[Exception] = []
    characters = 0
    for file in _files_in(path, but, problems):
        try:
            if expanded(file).is_symlink() and expanded(path).is_dir():  # it may lead to what is ignored, or outside
                raise UsageError(f"{file} is a link. Name it, to have it read.")
            label, text = _attachment(file)
        except UsageError as error:
            problems.append(error)
            continue
        found[label] = text
        characters += len(text)
        if characters > MAX_CHARACTERS:
            raise UsageError(f"{path} is over the limit of {MAX_CHARACTERS:,} characters. Narrow it.")
    for problem in problems[:MAX_NOTICES]:
        notice(f"Left out: {problem}")
    if len(problems) > MAX_NOTICES:
        notice(f"Left out: {len(problems) - MAX_NOTICES:,} more of {path}.")
    if not found:
        raise UsageError(f"No text file matches {path}. Check it, or name a file that is hidden or that git ignores.")
    return found


def _attachment(path: Path) -> tuple[str, str]:
    label = label_of(path)
    text = read_text(expanded(path))
    if not text.strip():
        raise UsageError(f"{label} is empty. Give a file with some text.")
    return label, quoted(label, text)


def _is_pattern(text: str) -> bool:
    return glob.escape(text) != text


def _files_in(path: Path, but: Collection[Path], problems: list[Exception]) -> list[Path]:
    """Sorted, and spelled as `path` is."""
    root = next((each for each in (path, *path.parents) if os.path.isdir(expanded(each))), path)  # noqa: PTH112
    folder = expanded(root).resolve()
    files = (file for file in _walk(folder, path.relative_to(root), problems) if file.is_file())
    listed = list(itertools.islice(files, MAX_FILES + 1))
    if len(listed) > MAX_FILES:
        raise UsageError(f"{path} matches over {MAX_FILES:,} files, which is the limit. Narrow it.")
    # Links may lead to one file by several paths. Its own, or else the shortest, is the last to be stored.
    listed.sort(key=lambda file: (not file.is_symlink(), -len(str(file)), file))
    by_target = {file.resolve(): root / file.relative_to(folder) for file in listed}
    for file in but:
        by_target.pop(Path(os.path.realpath(file)), None)
    return sorted(by_target.values(), key=Path.as_posix)


def _walk(folder: Path, pattern: Path, problems: list[Exception]) -> Iterator[Path]:
    """Less what git ignores, in a repository or not. Hidden files come only if the pattern asks for one."""
    import ignore
    from ignore.overrides import OverrideBuilder

    parts = pattern.parts
    builder = ignore.WalkBuilder(folder).ignore(False).require_git(False).follow_links(bool(parts))
    builder = builder.hidden(not any(part.startswith(".") for part in parts))
    if not parts:
        return _paths(builder.build(), problems)
    builder = builder.max_depth(None if "**" in parts else len(parts))
    visible = set(_paths(builder.build(), problems))
    try:
        only_matches = OverrideBuilder(folder).add(f"/{pattern.as_posix()}").build()
    except ignore.Error as error:
        raise UsageError(f"{pattern} is no file, and no valid pattern ({error}). Correct it.") from error
    # A match would bring back a file that is ignored.
    return filter(visible.__contains__, _paths(builder.overrides(only_matches).build(), problems=[]))


def _paths(walk: "Walk", problems: list[Exception]) -> Iterator[Path]:
    import ignore

    while True:
        try:
            yield next(walk).path()
        except StopIteration:
            return
        except (ignore.Error, ignore.IOError) as error:  # such as a folder that cannot be opened, or a circle of links
            problems.append(error)
