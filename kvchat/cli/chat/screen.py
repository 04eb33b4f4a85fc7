"""Draws a reply as it grows. Finished rows are written once and scroll away; only the last few are redrawn."""

import io
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from itertools import chain

from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from kvchat.cli.output import console, write_unchecked
from kvchat.system.interrupts import uninterrupted

from .cells import cells
from .keyboard import resumed
from .markdown import MarkdownStream

FRAME_S = 1 / 20
_CLEAR_ROW = "\x1b[K"
_CLEAR_BELOW = "\x1b[J"
_STOP_WRAPPING = "\x1b[?7l"
_WRAP = "\x1b[?7h"


class Screen:
    def __init__(self, terminal: Console) -> None:
        self._terminal = terminal
        self._width = terminal.width
        self._drawn: list[str] = []  # the unfinished rows; the cursor is at the end of the last

    def draw(self, finished: list[Text], unfinished: list[Text]) -> None:
        """Writes over the old rows rather than clearing them first, so that nothing flickers."""
        if self._drawn and (resumed.is_set() or self._terminal.width < self._width):
            self._drawn = []  # they may have moved, or been wrapped anew, so leave them
            write_unchecked("\n")
        resumed.clear()
        self._width = self._terminal.width
        # A row that scrolled off the top could not be redrawn.
        fitting = unfinished[-max(self._terminal.height - 1, 1) :]
        rows = [self._encoded(row) for row in finished]
        rows += [self._on_one_row(row) for row in fitting or [Text()]]
        old = self._drawn
        self._drawn = rows[len(finished) :]
        kept = 0
        while kept < min(len(old), len(rows)) - 1 and old[kept] == rows[kept]:
            kept += 1
        up = len(old) - 1 - kept
        write_unchecked("\r" + (f"\x1b[{up}A" if up > 0 else "") + "\n".join(rows[kept:]) + _CLEAR_BELOW)

    def _on_one_row(self, row: Text) -> str:
        """Terminals differ on widths beyond ASCII. If a row that is to be redrawn wrapped, it would show twice."""
        if row.plain.isascii():
            return self._encoded(row)
        return _STOP_WRAPPING + self._encoded(row) + _WRAP

    def _encoded(self, row: Text) -> str:
        with self._terminal.capture() as capture:
            self._terminal.print(
                Segments(Segment.apply_style(row.render(self._terminal), self._terminal.get_style(row.style))),
                crop=False,
            )
        # From the last column, clearing would take a character with it; and a tab writes over nothing.
        clears_first = cells(row) >= self._width or "\t" in row
        return _CLEAR_BELOW + capture.get() if clears_first else capture.get() + _CLEAR_ROW


def show_markdown(pieces: Iterator[str], before: str = "") -> None:
    """`before` is a start of the reply that is not shown again, but may have opened a block."""
    terminal = console(sys.stdout)
    markdown = MarkdownStream(terminal)
    screen = Screen(terminal)
    markdown.skip(before)
    first = next(pieces)
    waiting: list[str] = []
    drawn_at = 0.0
    notices = io.StringIO()
    try:
        with redirect_stderr(notices):  # a line in between would shift the rows
            for text in chain([first], pieces):
                waiting.append(text)
                if time.monotonic() - drawn_at >= FRAME_S:
                    with uninterrupted():
                        markdown.fit_width()
                        screen.draw(markdown.feed("".join(waiting)), markdown.preview())
                        waiting = []
                        drawn_at = time.monotonic()
    finally:
        with uninterrupted():
            screen.draw(markdown.feed("".join(waiting)) + markdown.finish(), [])
        sys.stderr.write(notices.getvalue())
