"""The terminal between prompts, and the prompt of a terminal that cannot move its cursor."""

import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PASTE_GAP_S = 0.03


@contextmanager
def keys_held_back() -> Iterator[None]:
    """What is typed during a reply waits for the next prompt, instead of being echoed into the reply."""
    if sys.platform == "win32":
        yield
        return
    import termios

    before, held = termios.tcgetattr(0), termios.tcgetattr(0)
    held[0] &= ~termios.ICRNL
    held[3] &= ~(termios.ECHO | termios.ICANON)
    termios.tcsetattr(0, termios.TCSANOW, held)
    try:
        yield
    finally:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(0, termios.TCSANOW, before)


def read_plainly() -> str:
    """A dumb terminal does not mark a paste, so lines that arrive together are one message."""
    print("> ", end="", file=sys.stderr, flush=True)
    data = os.read(0, 1 << 16)
    if not data:
        print(file=sys.stderr)
        raise EOFError
    while not data.endswith(b"\n") or (not data.startswith(b"/") and select.select([0], [], [], _PASTE_GAP_S)[0]):
        if not (more := os.read(0, 1 << 16)):
            break
        data += more
    return os.fsdecode(data).removesuffix("\n")
