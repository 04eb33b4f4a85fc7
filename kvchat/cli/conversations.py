"""`kvchat conversations`"""

import unicodedata
from datetime import datetime
from typing import Annotated

from kvchat import UsageError
from kvchat.system.storage import modified

from . import saved_chats
from .flags import conversation_names, option
from .inputs import as_text
from .output import excerpt, notice, width, write_line
from .transcripts import all_messages, as_markdown


def conversations(
    delete: Annotated[
        list[str] | None,
        option("--delete", "NAME", "Delete it, and its KV cache. Repeatable.", autocompletion=conversation_names),
    ] = None,
    show: Annotated[
        str | None, option("--show", "NAME", "Print it as Markdown.", autocompletion=conversation_names)
    ] = None,
    search: Annotated[str | None, option("--search", "TEXT", "Name those that have this text, in any case.")] = None,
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
    if show is not None:
        write_line(as_markdown(saved_chats.read(show)))
    elif search is not None:
        _search(as_text(search, "--search"))
    elif delete:
        _delete(delete)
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
    found = 0
    for name in saved_chats.names():
        try:
            messages = all_messages(saved_chats.read(name))
        except UsageError as error:
            notice(f"Not searched: {error}")
            continue
        if any(wanted in _folded(message["content"]) for message in messages):
            write_line(name)
            found += 1
    if not found:
        notice(f"No saved conversation has {excerpt(text, 60)!r}.")


def _delete(names: list[str]) -> None:
    for name in names:  # all or none
        saved_chats.require_saved(name)
    for claim in [saved_chats.Claim(name) for name in dict.fromkeys(names)]:
        claim.delete()
        claim.release()
        notice(f"Deleted {claim.name}.")


def listing() -> list[str]:
    lines = []
    names = saved_chats.names()
    longest = max(map(len, names), default=0)
    for name in names:
        when = datetime.fromtimestamp(modified(saved_chats.folder() / f"{name}.json"))
        start = f"{name:<{longest}}  {when:%Y-%m-%d %H:%M}  "
        try:
            saved = saved_chats.read(name)
        except UsageError as error:
            lines.append(f"{start}{error}")
            continue
        start += f"{saved.turns:>3} {'turn ' if saved.turns == 1 else 'turns'}  "
        lines.append(start + excerpt(saved.messages[0]["content"] if saved.messages else "", width() - len(start)))
    return lines
