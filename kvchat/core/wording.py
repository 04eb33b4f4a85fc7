"""Numbers as messages write them."""


def counted(count: int, noun: str) -> str:
    """1 token, but 1,024 tokens."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
