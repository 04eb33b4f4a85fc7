"""`complete --batch FILE.csv` or `.tsv`: a table with a heading, and a prompt for each row."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat import UsageError
from kvchat.core.errors import suggestion
from kvchat.core.wording import counted

from .batch import Row
from .inputs import MAX_CHARACTERS, read_filled_file
from .output import excerpt, notice
from .prompts import Instruction

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the first counts if the heading has one cell
_MAX_TITLE_ROWS = 10
# {{name}} stands for {name} itself. JSON's braces are left alone, since a quote follows them.
_PLACEHOLDER = re.compile(r"\{(\{ *\w[^{}\n]*\})\}|\{ *(\w[^{}\n]*)\}")

Cells = tuple[int, list[str]]  # the line on which it begins, and its cells


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SEPARATORS


@dataclass(frozen=True)
class _Layout:
    separator: str
    is_padded: bool  # a space follows each separator
    heading_line: int
    heading: list[str]
    is_table_like: bool  # a title is not: it has one cell

    @property
    def columns(self) -> list[str]:
        return list(map(_folded, self.heading))


class BatchTable(Iterator[Row]):
    """Like BatchFile. The whole file is checked first, since after a stray quote no row can be trusted."""

    def __init__(self, path: Path, instruction: Instruction) -> None:
        self._instruction = instruction
        self._placeholders = [match[2] for match in _PLACEHOLDER.finditer(instruction.argument) if match[2]]
        self._needed = list(map(_folded, self._placeholders)) or ["prompt"]
        lines = io.StringIO(read_filled_file(path), newline="").readlines()  # as csv counts them
        layout = _find_heading(path, lines, self._needed)
        self.columns = layout.heading
        self._names = layout.columns
        _report_title(path, lines, layout)
        self._rows = _rows_below(path, lines, layout)
        used = {"id", *self._needed}
        for name in used:
            if self._names.count(name) > 1:
                raise UsageError(f"{path} has two columns named {name!r}. Rename one.")
        self._check_rows(path, _rows_below(path, lines, layout), used)

    def _check_rows(self, path: Path, rows: Iterator[Cells], used: set[str]) -> None:
        gaps: dict[str, list[int]] = {_folded(name): [] for name in self._placeholders}  # the lines of empty cells
        has_rows = False
        for line, cells in rows:
            has_rows = True
            for name, cell in zip(self._names, cells):
                if name in gaps and not cell.strip():
                    gaps[name].append(line)
        if not has_rows:
            raise UsageError(f"{path} has a heading, but no rows. Give a prompt in each.")
        if unused := [name for name in self._names if name and name not in used]:
            notice(f"Columns that are not used: {excerpt(', '.join(unused), 80)}. {{NAME}} in the argument uses one.")
        for name, lines in gaps.items():
            if lines:
                notice(f"The column {name!r} is empty in {counted(len(lines), 'row')}, first in line {lines[0]}.")

    def ready(self) -> bool:
        return True

    def __next__(self) -> Row:
        line, cells = next(self._rows)
        row = dict(zip(self._names, cells))
        label = {"line": line} | ({"id": row["id"]} if "id" in row else {})
        count = len(self._names)
        return Row(self._fault_of(cells, row) or self._prompt(row), label, (cells + [""] * count)[:count])

    def _fault_of(self, cells: list[str], row: dict[str, str]) -> UsageError | None:
        count = len(self._names)
        if len(cells) < count or any(cell.strip() for cell in cells[count:]):
            return UsageError(
                f"The heading has {count} cells, and this row has {len(cells)}. "
                'Put "quotes" around a cell that holds a separator or a line break.'
            )
        if not any(row[name].strip() for name in self._needed):
            return UsageError(f"This row has nothing under {', '.join(self._needed)}. Fill it in, or remove the row.")
        return None

    def _prompt(self, row: dict[str, str]) -> str:
        argument = _PLACEHOLDER.sub(lambda match: match[1] or row[_folded(match[2])], self._instruction.argument)
        filled = replace(self._instruction, argument=argument)
        return filled.text if self._placeholders else filled.applied_to(row["prompt"])


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _reader(lines: list[str], separator: str, is_padded: bool, strict: bool) -> "Reader":
    csv.field_size_limit(MAX_CHARACTERS)
    return csv.reader(lines, delimiter=separator, skipinitialspace=is_padded, strict=strict)


def _find_heading(path: Path, lines: list[str], needed: list[str]) -> _Layout:
    """The first row that has the needed columns, which also shows the separator. csv.Sniffer guesses wrong on prose."""
    candidates = []
    for separator in _SEPARATORS[path.suffix.lower()]:
        reader = _reader(lines, separator, is_padded=True, strict=False)
        rows = [(reader.line_num, cells) for cells in islice(reader, _MAX_TITLE_ROWS + 2)]
        rows = [(line, cells) for line, cells in rows if any(map(str.strip, cells))]
        follows_one_cell = False  # which may be a title, or the heading of a table with one column
        for place, (line, cells) in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
            heading = list(cells)
            while not heading[-1].strip():
                heading.pop()
            is_padded = separator != "\t" and f"{separator} " in lines[line - 1]
            is_as_wide_as_the_rest = {len(each) for _, each in rows[place + 1 :]} == {len(cells)}
            is_table_like = len(heading) > 1 and (is_as_wide_as_the_rest or not follows_one_cell)
            follows_one_cell |= len(heading) == 1
            candidates.append(_Layout(separator, is_padded, line, heading, is_table_like))

    def fit(layout: _Layout) -> tuple[int, ...]:
        found = len(set(needed) & set(layout.columns))
        return found, layout.is_table_like, -layout.heading_line, len(layout.columns)

    best = max(candidates, key=fit, default=_Layout(",", False, 1, [], False))
    for name in needed:
        if name not in best.columns:
            raise UsageError(_no_column(path, name, best.columns, is_placeholder=needed != ["prompt"]))
    return best


def _no_column(path: Path, name: str, columns: list[str], is_placeholder: bool) -> str:
    if is_placeholder:
        remedy = "Correct the argument, or double the braces that name no column."
    else:
        remedy = "Add that heading, or name a column in the argument, as in 'Translate: {text}'."
    heading = excerpt(", ".join(columns), 80)
    return f"{path} has no column {name!r:.40}; its heading is {heading!r}. {suggestion(name, columns, remedy)}"


def _report_title(path: Path, lines: list[str], layout: _Layout) -> None:
    above = lines[: layout.heading_line - 1]
    if any(line.strip(f" \r\n{layout.separator}") and not line.startswith("sep=") for line in above):
        notice(f"The heading of {path} is in line {layout.heading_line}. What stands above it is not read.")


def _rows_below(path: Path, lines: list[str], layout: _Layout) -> Iterator[Cells]:
    """Without empty rows, which spreadsheets leave."""
    reader = _reader(lines[layout.heading_line :], layout.separator, layout.is_padded, strict=True)
    line = layout.heading_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = layout.heading_line + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"The row in line {line} of {path} has a stray or unclosed quote. "
            'Put "quotes" around the whole cell, and double those inside it.'
        ) from error
