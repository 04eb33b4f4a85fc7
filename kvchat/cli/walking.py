"""The files in a folder that match a pattern, less what git's rules ignore, in a repository or not."""

import codecs
import fnmatch
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dulwich.config import StackedConfig
from dulwich.errors import NotGitRepository
from dulwich.ignore import IgnoreFilter, default_user_ignore_filter_path, read_ignore_patterns
from dulwich.repo import Repo

ANY_DEPTH = "**"


class _Rules(NamedTuple):
    folder: Path  # which they are relative to
    filter: IgnoreFilter

    def ignore(self, path: Path, is_folder: bool) -> bool | None:
        """None if no rule speaks of it."""
        return self.filter.is_ignored(os.fsencode(path.relative_to(self.folder).as_posix() + "/" * is_folder))


def matches(folder: Path, pattern: tuple[str, ...], on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """`folder` is resolved. Links are listed, and not followed. As in a shell, a star passes over hidden names."""

    def walk(here: Path, pattern: tuple[str, ...], rules: list[_Rules]) -> Iterator[Path]:
        try:
            rules = rules + _rules_in(here / ".gitignore", here)
            entries = list(os.scandir(here))
        except OSError as error:
            on_error(error)
            return
        for entry in entries:
            path = here / entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            rests = _after(entry.name, pattern)
            if not rests or _is_ignored(path, is_folder, rules):
                continue
            if is_folder:
                for rest in filter(None, rests):
                    yield from walk(path, rest, rules)
            elif () in rests:
                yield path

    # A folder that the user names is read even if it is ignored.
    return walk(folder, pattern, [each for each in _rules_above(folder) if not _is_ignored(folder, True, [each])])


def _after(name: str, pattern: tuple[str, ...]) -> list[tuple[str, ...]]:
    """What is left of the pattern, for each way in which its start can match the name."""
    first, rest = pattern[0], pattern[1:]
    is_visible = name != ".git" and (first.startswith(".") or not name.startswith("."))
    if first == ANY_DEPTH:
        return _after(name, rest or ("*",)) + ([pattern] if is_visible else [])
    return [rest] if is_visible and fnmatch.fnmatchcase(name, first) else []


def _is_ignored(path: Path, is_folder: bool, rules: list[_Rules]) -> bool:
    """The nearest rule counts."""
    verdicts = (each.ignore(path, is_folder) for each in reversed(rules) if each.folder != path)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _rules_above(folder: Path) -> list[_Rules]:
    try:
        with Repo.discover(folder) as repository:
            top = Path(repository.path)
            config = repository.get_config_stack()
            excluded = _rules_in(Path(repository.commondir(), "info/exclude"), top)
    except NotGitRepository:
        top = Path(folder.anchor)
        config = StackedConfig.default()
        excluded = []
    rules = _rules_in(top / os.path.expanduser(default_user_ignore_filter_path(config)), top) + excluded  # noqa: PTH111
    for parent in reversed(folder.parents):
        if parent.is_relative_to(top):
            rules += _rules_in(parent / ".gitignore", parent)
    return rules


def _rules_in(file: Path, folder: Path) -> list[_Rules]:
    if not file.is_file():
        return []
    content = file.read_bytes().removeprefix(codecs.BOM_UTF8)  # as git does
    return [_Rules(folder, IgnoreFilter(read_ignore_patterns(io.BytesIO(content))))]
