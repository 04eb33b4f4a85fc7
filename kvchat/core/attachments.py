"""How an attached file is quoted in a message."""

import re


def quoted(label: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{label}:\n{fence}\n{text}\n{fence}"


def is_quoted_in(message: str, label: str) -> bool:
    return f"\n\n{label}:\n```" in f"\n\n{message}"


def typed_part(message: str) -> str:
    """What follows the files at its start. A file's fence is longer than any run of backticks inside it."""
    return re.sub(r"\A(?:[^\n]*:\n(`{3,})\n(?s:.*?)\n\1\n\n)+", "", message)
