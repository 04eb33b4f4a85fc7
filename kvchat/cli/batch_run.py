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

_NOT_WRITTEN = (".tsv", ".xlsx", ".xls", ".ods")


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
        if path.suffix.lower() in _NOT_WRITTEN:
            notice(f"{path} gets JSON Lines. For a table, name it .csv.")
        heading = csv_heading(self.rows.columns, self.samples > 1) if path.suffix.lower() == ".csv" else None
        with ExitStack() as stack:
            file = OutputFile(path, command, stack)
            lacks_heading = heading and not file.has_answer(key_of(heading), 0)  # it counts as the file's first row

            def has_answer(row: Row) -> bool:
                return file.has_answer(_key(row), 0 if heading else row.label.get("line", 0))

            rows = enumerate(self.rows, start=1 if heading else 0)
            lacking = _first_lacking(rows, file, has_answer)
            if lacking:
                engine = self.load()
                if heading and lacks_heading:
                    file.add(0, key_of(heading), heading.encode(), Outcome.WHOLE)
                later = ((number, row) for number, row in rows if not has_answer(row))
                self._fill(engine, file, lacking, later, Answer.as_csv if heading else Answer.as_json)
            file.finish()
        return file.outcomes

    def _fill(
        self,
        engine: "Engine",
        file: OutputFile,
        first: deque[Numbered],
        later: Iterator[Numbered],
        spell: Callable[[Answer], str],
    ) -> None:
        def lacking() -> Iterator[Numbered]:
            while first:
                yield first.popleft()
            yield from later

        finished: defaultdict[int, list[Answer]] = defaultdict(list)
        count = 0
        with activity(lambda: describe_reading(engine) or f"{count:,} answered"):
            answers = self._answers(engine, lacking(), lambda: bool(first) or self.rows.ready(), in_order=False)
            for number, answer, is_last in answers:
                finished[number].append(answer)
                if is_last:
                    samples = finished.pop(number)
                    text = "".join(map(spell, samples)).encode(errors="backslashreplace")
                    file.add(number, _key(answer.row), text, max(map(self._outcome, samples)))
                    count += 1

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
    return key_of([None if isinstance(row.prompt, UsageError) else row.prompt, row.cells])


def _first_lacking(rows: Iterator[Numbered], file: OutputFile, has_answer: Callable[[Row], bool]) -> deque[Numbered]:
    """Finds the row of each answer in the file, before the model loads. Empty if no row is left to answer."""
    lacking: deque[Numbered] = deque()
    answered = 0
    for number, row in rows:
        if has_answer(row):
            answered += 1
        else:
            lacking.append((number, row))
        if lacking and not file.unclaimed:
            break
    if file.unclaimed:
        difference = "the argument, a --file or a column differs, or an answered row has changed or gone"
        raise file.refusal(f"has {counted(answered, 'answer')} to this batch, and then another prompt's: {difference}")
    if lacking:
        answered += file.unclaimed_waiting
    if answered:
        outlook = "Going on." if lacking else "None is missing."
        notice(f"An earlier run has answered {counted(answered, 'row')}. {outlook}")
    return lacking
