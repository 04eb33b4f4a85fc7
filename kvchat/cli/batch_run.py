"""Runs `complete --batch`: its rows go to the engine, and their answers to stdout or to --output."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat import Options, UsageError
from kvchat.core.wording import counted
from kvchat.internals import OutputSpec, overridden

from .answers import Answer, csv_heading
from .batch import BatchFile, Prompt, Row
from .batch_table import BatchTable
from .output import notice, write
from .output_file import Outcome, OutputFile, key_of
from .progress import activity, describe_reading, with_prefill_progress

if TYPE_CHECKING:
    from kvchat import Engine

Numbered = tuple[int, Row]


@dataclass(frozen=True)
class BatchRun:
    """Each way to run it returns how many rows had each outcome."""

    rows: BatchFile | BatchTable
    load: Callable[[], "Engine"]
    options: Options
    system: str | None
    raw: bool
    samples: int

    def to_stdout(self) -> Counter[int]:
        engine = self.load()
        outcomes: Counter[int] = Counter()
        answers = self._answers(engine, enumerate(self.rows), self.rows.ready, in_order=True)
        for _, answer, _ in with_prefill_progress(engine, answers):
            write(answer.as_json())
            outcomes[self._outcome(answer)] += 1
        return outcomes

    def to_file(self, path: Path, command: Mapping[str, object]) -> Counter[int]:
        """`command` has the flags that shape the answers."""
        with ExitStack() as stack:
            heading = csv_heading(self.rows.columns, self.samples > 1) if path.suffix.lower() == ".csv" else None
            file = OutputFile(path, {**command, "batch": heading}, stack)
            rows = enumerate(self.rows)
            lacking = _first_lacking(rows, file)
            if lacking:
                later = (numbered for numbered in rows if not file.has_answer(_key(numbered[1])))
                self._fill(file, lacking, later, heading)
            file.finish()
        return file.outcomes

    def _fill(self, file: OutputFile, first: deque[Numbered], later: Iterator[Numbered], heading: str | None) -> None:
        engine = self.load()
        rows = itertools.chain((first.popleft() for _ in range(len(first))), later)
        finished: defaultdict[int, list[Answer]] = defaultdict(list)

        def describe() -> str:
            return describe_reading(engine) or f"{file.settled_rows:,} answered"

        with activity(describe):
            answers = self._answers(engine, rows, lambda: bool(first) or self.rows.ready(), in_order=False)
            for number, answer, is_last in answers:
                finished[number].append(answer)
                if is_last:
                    samples = finished.pop(number)
                    lines = [heading] if heading and not number else []
                    lines += map(Answer.as_csv if heading else Answer.as_json, samples)
                    text = "".join(lines).encode(errors="backslashreplace")
                    file.add(number, _key(answer.row), text, max(map(self._outcome, samples)))

    def _answers(
        self, engine: "Engine", rows: Iterator[Numbered], ready: Callable[[], bool], in_order: bool
    ) -> Iterator[tuple[int, Answer, bool]]:
        """Each with its row's number, and whether it is that row's last."""
        asked: dict[int, tuple[int, Row, Iterator[int]]] = {}

        def prompts() -> Iterator[Prompt | UsageError]:
            for place, (number, row) in enumerate(rows):
                asked[place] = (number, row, itertools.count())
                yield row.prompt

        for place, result in engine.complete_numbered(
            prompts(),
            self.options,
            system=self.system,
            raw=self.raw,
            samples=self.samples,
            ready=ready,
            in_order=in_order,
        ):
            number, row, samples = asked[place]
            sample = next(samples)
            answer = Answer(row, result, sample if self.samples > 1 else None)
            has_failed = isinstance(result, UsageError)
            if has_failed:
                notice(f"Error in line {row.label['line']}: {answer.error}" if row.label else f"Error: {answer.error}")
            is_last = has_failed or sample + 1 == self.samples
            if is_last:
                del asked[place]
            yield number, answer, is_last

    def _outcome(self, answer: Answer) -> Outcome:
        if isinstance(answer.result, UsageError):
            return Outcome.FAILED
        if answer.result.finish_reason != "length":
            return Outcome.WHOLE
        is_constrained = OutputSpec(overridden(self.options, answer.row.own_options)).is_exact
        return Outcome.CUT_SHORT if is_constrained else Outcome.CUT_OFF


def _key(row: Row) -> bytes:
    return key_of([None if isinstance(row.prompt, UsageError) else row.prompt, row.label, row.cells])


def _first_lacking(rows: Iterator[Numbered], file: OutputFile) -> deque[Numbered]:
    """Checks all that the file holds, before the model loads. Empty if no row is left to answer."""
    lacking: deque[Numbered] = deque()
    count = 0
    for number, row in rows:
        count = number + 1
        if not file.has_answer(_key(row)):
            lacking.append((number, row))
        if lacking and count >= file.stored_rows:
            break
    if count < file.stored_rows:
        raise file.refusal(f"answers {file.stored_rows:,} prompts, and this batch has only {count:,}")
    if done := count - len(lacking):
        notice(f"An earlier run has answered {counted(done, 'row')}. {'Going on.' if lacking else 'None is missing.'}")
    return lacking
