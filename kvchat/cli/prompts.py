"""How the argument, the files and piped text make a prompt."""

import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kvchat import UsageError
from kvchat.system.storage import expanded

from .documents import attachments, names_one_file
from .inputs import as_text, read_filled_file, read_text
from .output import notice


@dataclass(frozen=True)
class Instruction:
    """The argument and the files. Beside an argument, files come first, so that one reading serves every question."""

    argument: str
    files: str
    files_lead: bool
    input_first: bool

    @classmethod
    def read(
        cls, argument: str | None, paths: list[Path], raw: bool, input_first: bool, but: Collection[Path] = ()
    ) -> "Instruction":
        """A folder or a pattern passes over the files in `but`."""
        text = _read_argument(argument)
        files_lead = bool(text.strip()) and not raw
        if len(paths) == 1 and names_one_file(paths[0]) and not files_lead:
            return cls(text, read_filled_file(expanded(paths[0])), files_lead, input_first)
        found = {label: quoted for path in paths for label, quoted in attachments(path, but).items()}
        return cls(text, "\n\n".join(found.values()), files_lead, input_first)

    @property
    def text(self) -> str:
        """As a prompt of its own."""
        return _joined(self.argument, self.files, swapped=self.files_lead or self.input_first)

    @property
    def around(self) -> tuple[str, str]:
        """What goes before another prompt, and what after it."""
        leading = self.files if self.files_lead else ""
        own = self.argument if self.files_lead else _joined(self.argument, self.files)
        return (leading, own) if self.input_first else (_joined(leading, own), "")

    def applied_to(self, prompt: str) -> str:
        before, after = self.around
        return _joined(_joined(before, prompt), after)

    def require_text(self) -> None:
        if not self.text.strip():
            raise UsageError("The instruction for the batch is empty. Give it as the argument or with --file.")


def read_prompt(argument: str | None, paths: list[Path], raw: bool, input_first: bool = False) -> str:
    """The argument, and the files or else whatever is piped in."""
    instruction = Instruction.read(argument, paths, raw, input_first)
    piped = "" if paths or sys.stdin.isatty() else read_text(None)
    if input_first and bool(instruction.argument) != bool(instruction.files or piped):
        notice("--input-first changes nothing, since it needs both an argument and a file or piped text.")
    return instruction.applied_to(piped) if piped else instruction.text


def _read_argument(argument: str | None) -> str:
    text = as_text(argument or "", "The prompt")
    if os.path.isfile(text):  # noqa: PTH113 (Path's own raises for a long text)
        notice(f"The prompt is the name {text!r}, not that file's text. To read the file, use --file.")
    return text


def _joined(first: str, second: str, swapped: bool = False) -> str:
    """With a blank line between."""
    return "\n\n".join(filter(None, (second, first) if swapped else (first, second)))
