"""Text as people really save it: any BOM, UTF-16, Windows-1252, any line ending."""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvchat import UsageError

from .output import notice

MAX_CHARACTERS = 16_000_000  # in a prompt or one line; about four million tokens
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # how surrogateescape keeps such bytes
_NEVER_IN_TEXT = re.compile("[\x01-\x06\x0e-\x19\x1c-\x1f]")


def _encoding(head: bytes) -> str:
    for bom, name in _BOMS:
        if head.startswith(bom):
            return name
    even = head[0:512:2].count(0)
    odd = head[1:512:2].count(0)
    if min(even, odd) * 8 < max(even, odd) >= len(head[:512]) / 4:  # Latin text in UTF-16 without a BOM
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def name_of(path: Path | None) -> str:
    return "stdin" if path is None or str(path) == "-" else str(path)


@contextmanager
def opened(path: Path | None, newline: str | None) -> Iterator[io.TextIOWrapper]:
    """None or `-` is stdin."""
    name = name_of(path)
    try:
        with io.BufferedReader(io.FileIO(os.dup(0) if name_of(path) != str(path) else name)) as raw:
            encoding = _encoding(raw.peek(512))
            yield io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding == "utf-8" else "strict", newline)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise UsageError(f"{name} is binary data, or damaged UTF-16. Save it as UTF-8 text.") from error


def as_text(text: str, name: str, told: set[str] | None = None) -> str:
    """Takes what was decoded with surrogateescape, as arguments are. `told` keeps a notice from repeating."""
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters. Give a part of it.")
    undecodable = _NOT_UTF8.search(text)
    if "\0" in text or text.startswith("%PDF-") or (undecodable and _NEVER_IN_TEXT.search(text)):
        raise UsageError(f"{name} is binary data, not text. Convert it to text first.")
    if not undecodable:
        return text.removeprefix("\ufeff")
    data = text.encode("utf-8", "surrogateescape")
    try:
        return data.decode("utf-8-sig")  # an argument under an ASCII locale
    except UnicodeDecodeError:
        valid = data.decode("utf-8", "ignore")
    if len(valid.encode()) - len(valid) >= len(data) - len(valid.encode()) or re.search(
        b"[\x81\x8d\x8f\x90\x9d]", data
    ):
        raise UsageError(f"{name} is neither UTF-8 nor Windows-1252. Save it as UTF-8.")
    if told is None or not told:
        notice(f"{name} is not UTF-8; reading it as Windows-1252.")
    if told is not None:
        told.add(name)
    return data.decode("cp1252")


def read_text(path: Path | None) -> str:
    """All of a file, less one final newline."""
    with opened(path, newline="") as file:
        text = as_text(file.read(MAX_CHARACTERS + 1), name_of(path))
    return (text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")).removesuffix("\n")


def read_lines(path: Path | None) -> Iterator[tuple[int, str | UsageError]]:
    """Numbered lines that are not blank, as they arrive. A bad one is an error, and the rest still come."""
    told: set[str] = set()
    with opened(path, newline=None) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
            try:
                text = as_text(line.removesuffix("\n"), f"Line {number} of {name_of(path)}", told)
            except UsageError as error:
                if len(line) > MAX_CHARACTERS or (number == 1 and "binary" in str(error)):
                    raise
                yield number, error
            else:
                if text.strip():
                    yield number, text


def read_prompt(argument: str | None, file: Path | None) -> str:
    """The argument, then a blank line, then the file or whatever is piped in."""
    parts = [] if argument is None else [as_text(argument, "The prompt")]
    if file or (sys.stdin and not sys.stdin.isatty()):
        parts.append(read_text(file))
        if file and not parts[-1]:
            raise UsageError(f"{name_of(file)} is empty. Give a file with some text.")
    return "\n\n".join(filter(None, parts))
