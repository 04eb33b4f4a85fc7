"""`kvchat conversations`"""

import sys
import unicodedata
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from kvchat import UsageError
from kvchat.core.attachments import typed_part
from kvchat.system.storage import modified

from . import input_history, saved_chats
from .confirmation import YesFlag, confirm_deletion, require_deletion
from .flags import option
from .inputs import as_text
from .output import excerpt, notice, width, write_line
from .transcripts import all_messages, as_markdown, typed_texts


def conversations(
    delete: Annotated[
        list[str] | None,
        option(
            "--delete", "NAME", "Delete it, and all that is kept of it. Repeatable.", autocompletion=saved_chats.names
        ),
    ] = None,
    show: Annotated[
        str | None, option("--show", "NAME", "Print it as Markdown.", autocompletion=saved_chats.names)
    ] = None,
    search: Annotated[str | None, option("--search", "TEXT", "Name those that have this text, in any case.")] = None,
    yes: YesFlag = False,
) -> None:
    """List, show, search or delete saved conversations.

    \b
      kvchat conversations
      kvchat conversations --search lisbon
      kvchat conversations --show trip
      kvchat conversations --delete trip
    """
    if sum(each is not None for each in (delete, show, search)) > 1:
        raise UsageError("--show, --search and --delete do not go together. Give one of them.")
    require_deletion(yes, "--delete", is_given=bool(delete))
    if show is not None:
        write_line(as_markdown(saved_chats.read(show)))
    elif search is not None:
        _search(as_text(search, "--search"))
    elif delete:
        _delete(delete, yes)
    else:
        lines = listing()
        for line in lines:
            write_line(line)
        notice(f"{len(lines)} in {saved_chats.folder()}")


def _folded(text: str) -> str:
    """An accent may be a character of its own, and a phrase may run over a line break."""
    return unicodedata.normalize("NFC", " ".join(text.casefold().split()))


def _search(text: str) -> None:
    wanted = _folded(text)
    if not wanted:
        raise UsageError("--search is empty. Give it some text.")
    found = {}
    for name in saved_chats.names():
        try:
            messages = all_messages(saved_chats.read(name))
        except UsageError as error:
            notice(f"Not searched: {error}")
            continue
        matching = [message["content"] for message in messages if wanted in _folded(message["content"])]
        if matching:
            found[name] = matching[0]
    for name, start in zip(found, _names_and_dates(list(found))):
        line = start + _around(wanted, found[name], width() - len(start))
        write_line(line if sys.stdout.isatty() else name)
    if not found:
        notice(f"No saved conversation has {excerpt(text, 60)!r}.")


def _around(wanted: str, text: str, length: int) -> str:
    """One line of the text as it was written, from a little before the match."""
    words = text.split()
    folded = _folded(text)
    first = folded.count(" ", 0, folded.index(wanted))
    room = (length - len(wanted)) // 3
    while first and len(words[first - 1]) < room:
        first -= 1
        room -= len(words[first]) + 1
    return excerpt(("…" if first else "") + " ".join(words[first:]), length)


def _delete(names: list[str], yes: bool) -> None:
    for name in names:  # all or none
        saved_chats.require_saved(name)
    notice(f"This deletes {', '.join(dict.fromkeys(names))} for good.")
    confirm_deletion(yes)
    for claim in [saved_chats.Claim(name) for name in dict.fromkeys(names)]:
        typed = [claim.name]
        with suppress(UsageError):  # a damaged one can be deleted too
            typed += typed_texts(saved_chats.read(claim.name))
        input_history.forget(claim.name, typed)
        claim.delete()
        claim.release()
        notice(f"Deleted {claim.name}.")


def _names_and_dates(names: list[str]) -> list[str]:
    """The first columns of a listing."""
    longest = max(map(len, names), default=0)
    dates = [datetime.fromtimestamp(modified(saved_chats.folder() / f"{name}.json")) for name in names]
    return [f"{name:<{longest}}  {date:%Y-%m-%d %H:%M}  " for name, date in zip(names, dates)]


def listing() -> list[str]:
    lines = []
    names = saved_chats.names()
    for name, start in zip(names, _names_and_dates(names)):
        try:
            saved = saved_chats.read(name)
        except UsageError as error:
            lines.append(f"{start}{error}")
            continue
        start += f"{saved.turns:>3} {'turn ' if saved.turns == 1 else 'turns'}  "
        title = typed_part(saved.messages[0]["content"]) if saved.messages else ""
        lines.append(start + excerpt(title, width() - len(start)))
    return lines
