"""The question that every command asks before it deletes."""

import io
import sys
from typing import Annotated

import typer

from kvchat import UsageError

from .flags import option
from .output import notice, question

YesFlag = Annotated[bool, option("-y --yes", None, "Delete without asking.")]


def confirm_deletion(yes: bool) -> None:
    """Returns only after `--yes`, or a yes on stdin. Say first what will be deleted."""
    if yes:
        return
    question("Go on? [y/N] ")
    with io.FileIO(0, closefd=False) as stdin:  # a buffer would swallow the lines that are the next command's
        answer = stdin.readline(100)
    if not (sys.stdin.isatty() and answer.endswith(b"\n")):
        notice("")  # no echo has ended the question's line
    if answer.strip().lower() in (b"y", b"yes"):
        return
    if not sys.stdin.isatty():  # a script must not go on as if it had deleted
        raise UsageError("Nothing was deleted, since stdin did not say yes. To delete without asking, add --yes.")
    notice("Nothing was deleted.")
    raise typer.Exit


def require_deletion(yes: bool, flag: str, is_given: bool) -> None:
    if yes and not is_given:
        raise UsageError(f"--yes only answers the question of {flag}. Drop it.")
