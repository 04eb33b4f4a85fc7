"""Writes rows into docs/performance.md.

Between `<!-- NAME -->` and `<!-- /NAME -->` the page has one table for each machine, under a caption that names it.
"""

import re
from pathlib import Path
from typing import NamedTuple

from kvchat.backends.native.backend import NativeBackend
from kvchat.system.machine import usable_cores

from .running import header_lines, processor, row, row_line

PAGE = Path(__file__).parent.parent / "docs/performance.md"


def machine() -> str:
    return f"{processor()}, {NativeBackend(usable_cores()).describe()}"


class Table(NamedTuple):
    name: str
    keys: tuple[str, ...]  # the headings of the first columns, which tell one row from another
    figures: tuple[str, ...]

    def record(self, *cells: object) -> None:
        """Prints a row and saves it at once, in place of this machine's row with the same keys."""
        row(*cells)
        page = PAGE.read_text(encoding="utf-8")
        before, tables, after = self.split(page)
        lines = tables.setdefault(machine(), header_lines(*self.keys, *self.figures))
        key = row_line(*cells[: len(self.keys)])
        place = next((index for index, line in enumerate(lines) if line.startswith(key)), len(lines))
        lines[place : place + 1] = [row_line(*cells)]
        body = "".join(f"\n**{caption}**\n\n" + "\n".join(lines) + "\n" for caption, lines in tables.items())
        PAGE.write_text(f"{before}{body}\n{after}", encoding="utf-8")

    def split(self, page: str) -> tuple[str, dict[str, list[str]], str]:
        """The page up to these tables, each one's lines by its caption, and the rest of the page."""
        opening = f"<!-- {self.name} -->\n"
        closing = f"<!-- /{self.name} -->"
        parts = re.fullmatch(f"(.*{opening})(.*)({closing}.*)", page, re.S)
        if not parts:
            raise SystemExit(f"{PAGE} has no place for this table. Add the lines:\n{opening}{closing}")
        tables = re.findall(r"^\*\*(.+)\*\*\n\n((?:\|.*\n)+)", parts[2], re.M)
        return parts[1], {caption: table.splitlines() for caption, table in tables}, parts[3]
