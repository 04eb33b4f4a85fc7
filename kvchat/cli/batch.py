"""The rows of `complete --batch`, from JSON Lines or from a prompt a line."""

import json
import queue
import re
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvchat import UsageError
from kvchat.core.strict_json import parse_json

from .inputs import name_of, read_lines
from .output import excerpt, notice
from .prompts import Instruction

Prompt = str | dict[str, Any]
Line = tuple[int | None, str | UsageError]  # an error without a number ends the input

_PROMPT_FIELDS = ("prompt", "messages", "continue_final_message", "template_variables")
_FIELDS = (*_PROMPT_FIELDS, "options")
_MAX_HEADING_LINES = 10  # of comment or title, before the first object
_MAX_COLUMN_WORDS = 3


@dataclass(frozen=True)
class Row:
    prompt: Prompt | UsageError
    label: dict[str, Any]  # its line and id, which its result repeats
    cells: list[str]  # under its batch's `columns`, for a table of answers
    own_options: dict[str, Any] = field(default_factory=dict)  # an error in one of these is no flag's fault


class BatchFile(Iterator[Row]):
    def __init__(self, path: Path, instruction: Instruction) -> None:
        self._instruction = instruction
        lines = read_lines(path)
        first = next(lines, None)
        if first is None:
            raise UsageError(f"{name_of(path)} has no prompts. Give one on each line.")
        start = first[1].strip() if isinstance(first[1], str) else ""
        if start == "[" or start.replace(" ", "").startswith("[{"):
            raise UsageError(f"{name_of(path)} is one JSON list. Give one object a line, as `jq -c '.[]'` does.")
        if _is_heading(start, instruction.argument):
            raise UsageError(f"{name_of(path)} begins with a table's heading. Give it as a file named *.csv or *.tsv.")
        self._is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        self._has_begun = False
        self._taken: deque[Line] = deque([first])
        self._lines = _with_final_error(lines)
        self._arrived: queue.Queue[Line | None] | None = None
        self._unused: set[str] = set()
        if str(path) == "-" or not path.is_file():  # a pipe's writer may be waiting for our answers
            self._arrived = queue.Queue(maxsize=64)
            threading.Thread(target=_read_ahead, args=[self._lines, self._arrived], daemon=True).start()
            self._lines = iter(self._arrived.get, None)

    def ready(self) -> bool:
        return bool(self._taken) or self._has_arrived()

    def _has_arrived(self) -> bool:
        return self._arrived is None or not self._arrived.empty()

    @property
    def columns(self) -> list[str]:
        self._look_for_json()
        return ["id", "prompt"] if self._is_json else ["prompt"]

    def __next__(self) -> Row:
        self._look_for_json()
        number, text = self._taken.popleft() if self._taken else next(self._lines)
        label = {"line": number} if number else {}
        if not isinstance(text, UsageError) and not self._is_json:
            return Row(self._plain_prompt(text), label, [text])
        found = text if isinstance(text, UsageError) else _object_in(text)
        if isinstance(found, UsageError):
            return Row(found, label, [""] * len(self.columns))
        cells = [_as_cell(found.get("id", "")), _as_cell(found.get("prompt", found.get("messages", "")))]
        own_options = found["options"] if isinstance(found.get("options"), dict) else {}
        return Row(self._prompt(found), label | ({"id": found["id"]} if "id" in found else {}), cells, own_options)

    def _look_for_json(self) -> None:
        """Once, among the lines that have come by the time they are needed."""
        if self._has_begun:
            return
        self._has_begun = True
        while len(self._taken) <= _MAX_HEADING_LINES and self._has_arrived():
            if (line := next(self._lines, None)) is None:
                self._arrived = None  # its end has come, and need not be waited for again
                break
            self._taken.append(line)
        texts = [text.lstrip() for _, text in self._taken if isinstance(text, str)]
        first = next((text for text in texts if not text.startswith(("#", "//"))), "")
        self._is_json = self._is_json or first.startswith("{") or any(map(_is_batch_object, texts))

    def _plain_prompt(self, text: str) -> str | UsageError:
        if _is_batch_object(text):
            return UsageError("This line is JSON, but those before it are plain prompts. Remove them, or it.")
        return self._instruction.applied_to(text)

    def _prompt(self, row: dict[str, Any]) -> Prompt | UsageError:
        for key in sorted(row.keys() - {"id", *_FIELDS} - self._unused):
            self._unused.add(key)
            notice(f"The field {excerpt(key, 40)!r} is not used: a batch line has only id, {', '.join(_FIELDS)}.")
        prompt = {key: row[key] for key in _FIELDS if key in row}
        if isinstance(prompt.get("prompt"), str):
            prompt["prompt"] = self._instructed(prompt["prompt"])
        elif self._instruction.text and isinstance(prompt.get("messages"), list):
            questions = [each for each in prompt["messages"] if isinstance(each, dict) and each.get("role") == "user"]
            if not questions:
                return UsageError("The instruction goes with the user's last message, and there is none. Add one.")
            questions[-1]["content"] = self._instructed(questions[-1].get("content"))
        return prompt

    def _instructed(self, content: Any) -> Any:
        """What is empty or of a wrong type stays so, for the engine to refuse."""
        instruction = self._instruction
        if not instruction.text:
            return content
        if isinstance(content, str) and content.strip():
            return instruction.applied_to(content)
        if isinstance(content, list) and content:
            before, after = instruction.around
            return [*_parts(before and f"{before}\n\n"), *content, *_parts(after and f"\n\n{after}")]
        return content


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []


def _object_in(line: str) -> dict[str, Any] | UsageError:
    try:
        found = parse_json(line)
    except json.JSONDecodeError as error:
        return UsageError(f"This is not JSON ({error.msg}, column {error.colno}). Give one object a line.")
    except UsageError as error:
        return error
    if not isinstance(found, dict):
        return UsageError('Give an object with either "prompt" (a string) or "messages" (a list).')
    return found


def _as_cell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_heading(line: str, argument: str) -> bool:
    """Whether it lists short names, among them one that a table's prompts would come from."""
    names = [cell.strip(' "').casefold() for cell in re.split("[,;\t]", line)]
    if line.startswith("{") or any(len(name.split()) > _MAX_COLUMN_WORDS for name in names):
        return False
    return any(name == "prompt" or f"{{{name}}}" in argument.casefold() for name in names if name)


def _is_batch_object(text: str) -> bool:
    if not text.lstrip().startswith("{"):
        return False
    try:
        return not parse_json(text).keys().isdisjoint(_PROMPT_FIELDS)
    except ValueError:
        return False


def _with_final_error(lines: Iterator[Line]) -> Iterator[Line]:
    """If the rest is unreadable, what came before still gets its answer."""
    try:
        yield from lines
    except UsageError as error:
        yield None, error


def _read_ahead(lines: Iterator[Line], arrived: "queue.Queue[Line | None]") -> None:
    try:
        for line in lines:
            arrived.put(line)
    except Exception as error:  # else the reader would wait for ever
        arrived.put((None, UsageError(str(error))))
    arrived.put(None)
