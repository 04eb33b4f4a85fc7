"""The clipboard, for /copy."""

import base64
import os
import sys
from contextlib import suppress

from kvchat import UsageError
from kvchat.cli.output import can_redraw, inert


def copy(text: str) -> bool:
    """Returns False if only the terminal was asked, which does not say whether it complied."""
    import pyperclip

    text = inert(text, terminal=False)  # it may be pasted into a terminal
    text = text.encode(errors="backslashreplace").decode()
    if not os.environ.get("SSH_CONNECTION"):  # else this machine's clipboard is not the user's
        with suppress(pyperclip.PyperclipException, OSError):
            pyperclip.copy(text)
            return True
    if not can_redraw(sys.stderr):
        raise UsageError("There is no clipboard here. Install xclip or wl-clipboard, or use /export.")
    print(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\x07", end="", file=sys.stderr, flush=True)
    return False
