"""Markdown as it arrives, a line at a time.

rich's own Markdown needs the whole text, and may then change any of it. Here a row is final once its line has ended,
and a long line is taken in pieces, so the cost of a token is bounded. Line breaks and list numbers stay as written.
"""

import copy
import re
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from kvchat.cli.output import inert
from kvchat.core.tags import REASONING_TAGS

from .cells import cells, wrapped
from .styling import Highlighter, inline, table_rows

_FENCE = re.compile(r"(?P<indent> *(?:[-*+] +|\d{1,9}[.)] +)?)(?P<marker>`{3,}(?=[^`]*$)|~{3,}) *(?P<language>.*)")
_RULE = re.compile(r" *([-*_])( *\1){2,} *")
_LINE = re.compile(r"(?P<quotes>(?:> |>$)*)(?P<indent> *)(?:(?P<heading>#{1,6}) +|(?P<bullet>[-*+]|\d{1,9}[.)]) +)?")
_BREAK = re.compile(f"(?= |{'|'.join(map(re.escape, REASONING_TAGS.values()))})")
_LONGEST_TAG = max(map(len, REASONING_TAGS.values()))
_ROWS_A_PIECE = 4
_MAX_TABLE_ROWS = 50
_LONGEST_TABLE_ROW = 2000


class _Line(NamedTuple):
    """A line of the source that has begun, and whose end has not arrived."""

    margin: Text  # of its next row
    later_margin: Text
    style: str
    last_row: Text  # to which the next piece may add


def _closing_tag_for(line: str) -> str:
    """Empty unless the line opens a block of reasoning."""
    return next((closing for opening, closing in REASONING_TAGS.items() if line.lstrip().startswith(opening)), "")


def _shown_bullet(marker: str | None) -> str:
    if not marker:
        return ""
    return "• " if marker in "-*" else f"{marker} "


def _heading_style(hashes: str | None) -> str:
    if not hashes:
        return ""
    return "bold underline" if len(hashes) < 3 else "bold"


class MarkdownStream:
    """Its fields are replaced and never changed, so that a shallow copy can look ahead."""

    def __init__(self, terminal: Console) -> None:
        self._terminal = terminal
        self.fit_width()
        self._source = ""  # of the open line, not yet taken
        self._line: _Line | None = None
        self._fence = ""
        self._code = Highlighter("")
        self._table: tuple[str, ...] = ()
        self._closing_tag = ""  # of the reasoning, while that goes on

    def fit_width(self) -> None:
        self._width = max(self._terminal.width - 1, 4)

    def feed(self, text: str) -> list[Text]:
        """The rows that have become final. Only a line of code may be wider than the terminal."""
        rows: list[Text] = []
        for index, part in enumerate(inert(text).split("\n")):
            if index:
                rows += self._take(len(self._source), ends=True)
            self._source += part
            while cut := self._cut():
                rows += self._take(cut, ends=False)
        return rows

    def finish(self, with_table: bool = True) -> list[Text]:
        if not with_table:
            self._table = ()
        rows = []
        if self._source or self._line:
            rows = self._take(len(self._source), ends=True)
        return rows + self._end_table()

    def preview(self) -> list[Text]:
        """The rows that are not final yet, as they stand. None is wider than the terminal."""
        # Until a table ends, the widths of its columns are unknown.
        rows = [Text(line, "dim") for line in self._table[-_ROWS_A_PIECE:]]
        rows += copy.copy(self).finish(with_table=False)
        fitted = []
        for row in rows:
            if cells(row) > self._width or "\t" in row:
                fitted += self._wrapped(row, self._width)
            else:
                fitted.append(row)
        return fitted

    def skip(self, text: str) -> None:
        """Takes note of the blocks that this text leaves open."""
        self.feed(text)
        self.finish()

    def _cut(self) -> int:
        """Where the open line's next piece ends; 0 while it is short. How the text arrived makes no difference."""
        source = self._source
        longest = _LONGEST_TABLE_ROW if self._starts_table_row(source) else _ROWS_A_PIECE * self._width
        if len(source) <= longest + _LONGEST_TAG:
            return 0
        breaks = [found.start() for found in _BREAK.finditer(source, longest // 4, longest + _LONGEST_TAG)][::-1]
        outside_spans = (at for at in breaks if not any(source.count(mark, 0, at) % 2 for mark in ("`", "**", "*")))
        return next(outside_spans, breaks[0] if breaks else longest)

    def _starts_table_row(self, source: str) -> bool:
        return source.lstrip().startswith("|") and not (self._line or self._fence or self._closing_tag)

    def _take(self, length: int, ends: bool) -> list[Text]:
        piece = self._source[:length]
        self._source = self._source[length:]
        piece = piece.removesuffix(inert("\r")) if ends else piece
        return self._rows(piece if self._fence else piece.replace("\t", "    "), ends)

    def _rows(self, piece: str, ends: bool) -> list[Text]:
        if ends and self._starts_table_row(piece):
            self._table += (piece,)
            return self._end_table() if len(self._table) == _MAX_TABLE_ROWS else []
        rows = self._end_table()
        if not (self._closing_tag or self._line or self._fence):
            self._closing_tag = _closing_tag_for(piece)
        if self._closing_tag:
            return rows + self._reasoning_rows(piece, ends)
        if ends and not self._line and (fence := _FENCE.fullmatch(piece)) and (edge := self._cross_fence(fence)):
            return rows + self._wrapped(edge, self._width)
        if self._fence:
            return rows + self._code_rows(piece, ends)
        if ends and not self._line and _RULE.fullmatch(piece):
            return [*rows, Text("─" * self._width, "dim")]
        if not self._line:
            piece = self._begin_line(piece)
        return rows + self._flow(inline(piece, colours=not self._terminal.no_color), ends)

    def _reasoning_rows(self, piece: str, ends: bool) -> list[Text]:
        thought, closing, answer = piece.partition(self._closing_tag)
        if closing:
            self._closing_tag = ""
        self._line = self._line or _Line(Text(), Text(), "dim", Text())
        rows = self._flow(Text(thought + closing), ends or bool(closing))
        return rows + self._rows(answer.lstrip(), ends) if answer.strip() else rows

    def _cross_fence(self, fence: re.Match[str]) -> Text | None:
        """None if the line is only code that looks like a fence."""
        if self._fence and (
            fence["language"].strip() or fence["indent"].strip() or not fence["marker"].startswith(self._fence)
        ):
            return None
        self._fence = "" if self._fence else fence["marker"]
        self._code = Highlighter(fence["language"])
        return Text(f"{fence['indent']}─── {fence['language']}".rstrip(), "dim")

    def _code_rows(self, piece: str, ends: bool) -> list[Text]:
        """A line of ordinary length is left for the terminal to wrap, so that it can be copied whole."""
        self._code, code = self._code.highlight(piece, ends)
        if ends and not self._line:
            return [code]
        self._line = self._line or _Line(Text(), Text(), "", Text())
        return self._flow(code, ends)

    def _begin_line(self, piece: str) -> str:
        """Returns what follows its markers."""
        start = _LINE.match(piece)
        assert start
        bullet = _shown_bullet(start["bullet"])
        margin = Text.assemble(("▌ " * start["quotes"].count(">"), "dim"), start["indent"])
        if len(margin) + len(bullet) > self._width // 2:
            self._line = _Line(Text(), Text(), "", Text())
            return piece
        style = _heading_style(start["heading"])
        self._line = _Line(margin + Text(bullet, "yellow"), margin + " " * len(bullet), style, Text())
        return piece[start.end() :]

    def _flow(self, text: Text, ends: bool) -> list[Text]:
        line = self._line
        assert line
        text.stylize_before(line.style)
        rows = self._wrapped(line.last_row + text, max(self._width - len(line.margin), 2))
        last_row = Text() if ends else rows.pop()
        margin = line.later_margin if rows else line.margin
        self._line = None if ends else line._replace(margin=margin, last_row=last_row)
        return [(line.later_margin if index else line.margin) + row for index, row in enumerate(rows)]

    def _wrapped(self, text: Text, width: int) -> list[Text]:
        return wrapped(text, self._terminal, width)

    def _end_table(self) -> list[Text]:
        lines = self._table
        self._table = ()
        if not lines:
            return []
        as_written = (row for line in lines for row in self._wrapped(Text(line), self._width))
        return table_rows(lines, self._terminal, self._width) or list(as_written)
