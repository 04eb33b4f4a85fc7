"""Pictures of a cache, in plain text."""

from collections.abc import Sequence


def bar(cells: Sequence[bool], width: int) -> str:
    """At most `width` characters: █ where all cells are set, ▒ where some are, · where none is."""
    width = max(min(width, len(cells)), 1)
    picture = ""
    for index in range(width):
        group = cells[index * len(cells) // width : (index + 1) * len(cells) // width]
        if not any(group):
            picture += "·"
        elif all(group):
            picture += "█"
        else:
            picture += "▒"
    return picture
