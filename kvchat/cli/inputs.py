"""Text as people really save it: any BOM, UTF-16, Windows-1252, any line ending."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvchat import UsageError

from .output import notice

MAX_CHARACTERS = 16_000_000  # in a prompt or one line; about four million tokens
_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ENCODINGS = ("utf-8", "utf-8-sig", "cp1252", *_WIDE_ENCODINGS)
_LEAST_CONFIDENCE = 0.003  # chardet gives Western words in Windows-1252 more, and other alphabets less
_SURROGATE = re.compile("[\ud800-\udfff]")
_RARE_IN_TEXT = re.compile("[\x01-\x06\x0e-\x19\x1c-\x1f]")
_OFFICE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip file, and Microsoft's older container
_WAYS_TO_TEXT = {
    (".docx", ".odt", ".epub"): "`pandoc FILE -t plain`",
    (".doc",): "`libreoffice --convert-to txt FILE`",
    (".xlsx", ".xlsm", ".xls", ".ods"): "`libreoffice --convert-to csv FILE`, or save it as CSV",
    (".pptx", ".ppt", ".odp"): "`libreoffice --convert-to pdf FILE` and then `pdftotext`",
}

# A decoder that raised would lose the good lines of the same block.
codecs.register_error("kvchat-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


def _encoding_of(data: bytes) -> str:
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None
    )
    encoding = found["encoding"] if found["confidence"] >= _LEAST_CONFIDENCE else None
    return encoding or "utf-8"  # which refuses what it cannot read


def _refuse_document(start: bytes, path: Path | None) -> None:
    if start.startswith(b"%PDF-"):
        raise UsageError(f"{name_of(path)} is a PDF, not text. Get its text with `pdftotext -layout FILE -`.")
    suffix = path.suffix.lower() if path else ""
    for suffixes, way in _WAYS_TO_TEXT.items():
        if suffix in suffixes and start.startswith(_OFFICE_SIGNATURES):
            raise UsageError(f"{path} is an Office document, not text. Get its text with {way}.")


def _decoded(data: bytes, name: str, told: set[str]) -> str:
    """`told` keeps a notice from repeating."""
    encoding = _encoding_of(data)
    text = _checked(data.decode(encoding, "kvchat-mark"), name, encoding)
    if encoding == "cp1252" and not data.decode("utf-8", "ignore").isascii():
        raise UsageError(f"{name} is UTF-8 with damaged bytes, or mixes encodings. Save it as UTF-8.")
    if encoding == "cp1252" and not data.isascii() and encoding not in told:
        told.add(encoding)
        notice(f"{name} is not UTF-8; reading it as Windows-1252.")
    return text


def _checked(text: str, name: str, encoding: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise _FatalError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters. Give a part of it.")
    if _is_binary(text):
        raise _FatalError(f"{name} is binary data, or UTF-16 without a BOM. Convert it to UTF-8 text first.")
    if _SURROGATE.search(text) or text.startswith("\ufffe"):  # a BOM, read in the wrong byte order
        raise UsageError(
            f"{name} is damaged, binary, or in another encoding than {encoding.upper()}. Save it as UTF-8."
        )
    return text.removeprefix("\ufeff")


def _is_binary(text: str) -> bool:
    start = text[:1000]
    return "\0" in text or len(_RARE_IN_TEXT.findall(start)) > len(start) / 4


class _FatalError(UsageError):
    """No later line of that input can be trusted either."""


def name_of(path: Path | None) -> str:
    return "stdin" if path is None or str(path) == "-" else str(path)


@contextmanager
def _opened(path: Path | None) -> Iterator["io.BufferedReader[io.FileIO]"]:
    """None or `-` is stdin."""
    is_stdin = path is None or str(path) == "-"
    if "\0" in str(path):
        raise UsageError("A path cannot hold a NUL character. Remove it.")
    try:
        with io.BufferedReader(io.FileIO(os.dup(0) if is_stdin else str(path))) as file:
            yield file
    except OSError as error:
        raise UsageError(f"Cannot read {name_of(path)}: {error.strerror}. Check the path.") from error


def as_text(argument: str, name: str) -> str:
    """Python keeps the bytes of an argument that the locale cannot decode as surrogates."""
    if _SURROGATE.search(argument):
        return _decoded(argument.encode(errors="surrogateescape"), name, told=set())
    return _checked(argument, name, "utf-8")


def read_text(path: Path | None) -> str:
    """All of a file, less one final newline."""
    with _opened(path) as file:
        data = file.read(4 * (MAX_CHARACTERS + 2))  # enough to pass the limit in any encoding
    if not data:  # as in most scripts, whose stdin is empty
        return ""
    _refuse_document(data, path)
    text = _decoded(data, name_of(path), told=set())
    line_ending = "\r\n" if "\n" in text else "\r"
    return text.replace(line_ending, "\n").removesuffix("\n")


def read_lines(path: Path | None) -> Iterator[tuple[int, str | UsageError]]:
    """Numbered lines that are not blank, as they arrive. A bad one is an error, and the rest still come."""
    told: set[str] = set()
    with _opened(path) as file:
        _refuse_document(file.peek(), path)
        encoding = _encoding_of(file.peek())
        # Lines of ASCII say nothing of those to come, so a narrow encoding is found for each line.
        is_wide = encoding in _WIDE_ENCODINGS
        if is_wide:
            reader = io.TextIOWrapper(file, encoding, "kvchat-mark")
        else:
            reader = io.TextIOWrapper(file, "utf-8", "surrogateescape")
        for number, line in enumerate(iter(lambda: reader.readline(MAX_CHARACTERS + 1), ""), 1):
            name = f"Line {number} of {name_of(path)}"
            line = line.removesuffix("\n")
            try:
                if not is_wide and _SURROGATE.search(line):
                    text = _decoded(line.encode(errors="surrogateescape"), name, told)
                else:
                    text = _checked(line, name, encoding)
            except UsageError as error:
                if len(line) > MAX_CHARACTERS or (number == 1 and isinstance(error, _FatalError)):
                    raise
                yield number, error
            else:
                if text.strip():
                    yield number, text


def read_filled_file(path: Path) -> str:
    text = read_text(path)
    if not text:
        raise UsageError(f"{name_of(path)} is empty. Give a file with some text.")
    return text
