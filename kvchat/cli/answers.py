"""A batch's results as JSON Lines, or as the rows of a table."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from kvchat import UsageError

from .output import explained, fields_of, inert, notice
from .transcripts import readable_text

if TYPE_CHECKING:
    from kvchat import Completion

    from .batch import Row

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-][\d.,]+(?:[eE][+-]?\d+)?%?\s*")


class Answer(NamedTuple):
    row: "Row"
    result: "Completion | UsageError"
    sample: int | None  # None if there is one for each row

    @property
    def error(self) -> str:
        return explained(self.result, not_flags=self.row.own_options)

    def as_json(self) -> str:
        fields: dict[str, Any] = dict(self.row.label)
        if isinstance(self.result, UsageError):
            fields["error"] = self.error
        else:
            fields |= ({} if self.sample is None else {"sample": self.sample}) | fields_of(self.result)
        return json.dumps(fields, allow_nan=False) + "\n"

    def as_csv(self) -> str:
        """A row that failed has an empty answer."""
        result = self.result
        answer = ""
        if not isinstance(result, UsageError):
            answer = readable_text(result.text) if result.tool_calls else result.answer
        return csv_line([*self.row.cells, *([] if self.sample is None else [str(self.sample)]), answer])


def csv_heading(columns: list[str], has_samples: bool) -> str:
    """Excel takes a file for UTF-8 only if it begins with a BOM."""
    taken = {column.strip().casefold() for column in columns}
    added = [_unused(name, taken) for name in (["sample", "answer"] if has_samples else ["answer"])]
    return "\ufeff" + csv_line(columns + added)


def _unused(name: str, taken: set[str]) -> str:
    if name not in taken:
        return name
    other = next(each for number in itertools.count(2) if (each := f"{name}_{number}") not in taken)
    notice(f"The table has a column {name!r} already, so the new one is {other!r}.")
    return other


def csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_as_text, cells))
    return line.getvalue()


def _as_text(cell: str) -> str:
    """After an apostrophe, a spreadsheet runs no formula. A signed number is none."""
    cell = inert(cell, terminal=False)
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
