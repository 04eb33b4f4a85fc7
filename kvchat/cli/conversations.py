"""`kvchat conversations`"""

from datetime import datetime
from typing import Annotated

from kvchat import UsageError

from . import saved_chats
from .flags import conversation_names, option
from .output import excerpt, notice, width, write_line


def conversations(
    delete: Annotated[
        list[str] | None,
        option("--delete", "NAME", "Delete it, and its KV cache. Repeatable.", autocompletion=conversation_names),
    ] = None,
) -> None:
    """List or delete saved conversations.

    \b
      kvchat conversations
      kvchat conversations --delete trip
    """
    if not delete:
        for line in (lines := listing()):
            write_line(line)
        notice(f"{len(lines)} in {saved_chats.folder()}")
        return
    for name in delete:  # all or none
        saved_chats.require_saved(name)
    for claim in [saved_chats.Claim(name) for name in dict.fromkeys(delete)]:
        claim.delete()
        claim.release()
        notice(f"Deleted {claim.name}.")


def listing() -> list[str]:
    lines = []
    names = saved_chats.names()
    longest = max(map(len, names), default=0)
    for name in names:
        when = datetime.fromtimestamp(saved_chats.modified(saved_chats.folder() / f"{name}.json"))
        start = f"{name:<{longest}}  {when:%Y-%m-%d %H:%M}  "
        try:
            saved = saved_chats.read(name)
        except UsageError as error:
            lines.append(f"{start}{error}")
            continue
        start += f"{saved.turns:>3} {'turn ' if saved.turns == 1 else 'turns'}  "
        lines.append(start + excerpt(saved.messages[0]["content"] if saved.messages else "", width() - len(start)))
    return lines
