"""How wide a text is on a terminal."""

import unicodedata

from rich.console import Console
from rich.text import Text


def cells(text: Text) -> int:
    """The larger of two widths, since rich counts by grapheme and many terminals count by character."""
    if text.plain.isascii():
        return text.cell_len
    return max(text.cell_len, sum(map(_cells_alone, text.plain)))


def _cells_alone(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def wrapped(text: Text, terminal: Console, width: int) -> list[Text]:
    """Narrows what rich may use, until the rows fit by either count."""
    allowed = width
    while True:
        rows = list(text.wrap(terminal, allowed, overflow="fold"))
        excess = max(map(cells, rows), default=0) - width
        if excess <= 0 or allowed <= 2:
            return rows
        allowed = max(allowed - (excess + 1) // 2, allowed // 2, 2)
