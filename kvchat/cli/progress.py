"""One passing line on stderr, for waits that turn out to be long."""

import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from .output import can_redraw, passing_line

if TYPE_CHECKING:
    from ..stream import Stream

PATIENCE_S, INTERVAL_S = 0.5, 0.15
BAR_WIDTH = 20


@contextmanager
def activity(describe: Callable[[], str]) -> Iterator[None]:
    if not can_redraw(sys.stderr):
        yield
        return
    ended = threading.Event()

    def animate() -> None:
        frames = itertools.cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏")
        with suppress(OSError), passing_line() as show:  # the terminal may have gone
            while not ended.wait(INTERVAL_S):
                show(f"{next(frames)} {describe()}")

    thread = threading.Timer(PATIENCE_S, animate)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.cancel()
        thread.join()


def with_prefill_progress(stream: "Stream") -> Iterator[str]:
    """The stream's text."""

    def describe() -> str:
        done, total = stream._progress()
        filled = BAR_WIDTH * done // total
        return f"reading {'━' * filled}{'┄' * (BAR_WIDTH - filled)} {done:,}/{total:,} tokens"

    with activity(describe):
        first = next(stream, "")
    yield first
    yield from stream
