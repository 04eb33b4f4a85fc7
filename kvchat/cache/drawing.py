"""Pictures of a cache, in plain text."""

from collections.abc import Sequence


def bar(cells: Sequence[bool], width: int) -> str:
    """At most `width` characters: █ where all cells are set, ▒ where some are, · where none is."""
    width = max(min(width, len(cells)), 1)
    groups = (cells[index * len(cells) // width : (index + 1) * len(cells) // width] for index in range(width))
    return "".join("·" if not any(group) else "█" if all(group) else "▒" for group in groups)
