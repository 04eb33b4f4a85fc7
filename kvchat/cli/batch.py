"""`complete --batch`: JSON Lines or a prompt a line in, JSON Lines out, in the same order."""

import itertools
import json
import queue
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvchat import UsageError

from .inputs import name_of, read_lines
from .output import notice

Prompt = str | list[dict[str, str]]
Line = tuple[int, str | UsageError]


class BatchFile(Iterator[Prompt | UsageError]):
    """The prompts of a file. `labels` holds the line and id of each that was taken and not yet answered."""

    def __init__(self, path: Path) -> None:
        lines = read_lines(path)
        first = next(lines, None)
        if first is None:
            raise UsageError(f"{name_of(path)} has no prompts. Give one on each line.")
        start = first[1].strip() if isinstance(first[1], str) else ""
        if start == "[" or start.replace(" ", "").startswith("[{"):
            raise UsageError(f"{name_of(path)} is one JSON list. Give one object a line, as `jq -c '.[]'` does.")
        self._is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or start.startswith("{")
        self._lines: Iterator[Line] = itertools.chain([first], lines)
        self._arrived: queue.Queue[Line | Exception | None] | None = None
        self._unused: set[str] = set()
        self.labels: deque[dict[str, Any]] = deque()
        if not path.is_file():  # a pipe's writer may be waiting for our answers
            self._arrived = queue.Queue(maxsize=64)
            threading.Thread(target=self._read_ahead, args=[self._arrived], daemon=True).start()

    def _read_ahead(self, arrived: "queue.Queue[Line | Exception | None]") -> None:
        try:
            for line in self._lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    def ready(self) -> bool:
        return self._arrived is None or not self._arrived.empty()

    def __next__(self) -> Prompt | UsageError:
        line: Line | Exception | None
        try:
            line = self._arrived.get() if self._arrived else next(self._lines, None)
        except UsageError as error:
            line = error
        if line is None:
            raise StopIteration
        if isinstance(line, Exception):  # the rest is unreadable, but what came before still gets its answer
            self.labels.append({})
            return UsageError(str(line))
        number, text = line
        self.labels.append({"line": number})
        return self._parse(text) if self._is_json and isinstance(text, str) else text

    def _parse(self, text: str) -> Prompt | UsageError:
        def refuse_constant(name: str) -> None:
            raise ValueError(f"{name} is not a JSON value")

        try:
            row = json.loads(text, parse_constant=refuse_constant)
        except (ValueError, RecursionError) as error:
            return UsageError(f"This is not JSON ({error}). Give one object a line.")
        if isinstance(row, dict) and "id" in row:
            self.labels[-1]["id"] = row["id"]
        given = {key: row[key] for key in ("prompt", "messages") if isinstance(row, dict) and row.get(key) is not None}
        if len(given) != 1 or not isinstance(row.get("prompt") or "", str) or isinstance(row.get("messages"), str):
            return UsageError('Give an object with either "prompt" (a string) or "messages" (a list).')
        for key in sorted(row.keys() - {"id", "prompt", "messages"} - self._unused):
            self._unused.add(key)
            notice(f"The field {key!r} is not used: a batch line has only id, and prompt or messages.")
        prompt: Prompt = given.popitem()[1]
        return prompt
