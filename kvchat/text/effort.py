"""OpenAI's reasoning_effort, in the terms of a chat template that has other levels or only a switch."""

from collections.abc import Callable, Mapping
from typing import Any

EFFORT = "reasoning_effort"
SWITCH = "enable_thinking"
LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def with_effort_translated(
    variables: Mapping[str, Any],
    reads: Callable[[str], bool],
    accepts: Callable[[Mapping[str, Any]], bool],
    tell: Callable[[str], None],
) -> dict[str, Any]:
    """`reads` says whether the template has a variable, and `accepts` whether it takes these."""
    wanted = variables.get(EFFORT)
    if wanted not in LEVELS or not (reads(EFFORT) or reads(SWITCH)):
        return dict(variables)
    others = {name: value for name, value in variables.items() if name != EFFORT}
    if reads(SWITCH):
        others.setdefault(SWITCH, wanted != "none")
        if wanted == "none":
            return others
    if not reads(EFFORT):
        tell(f"This chat template has no levels of reasoning, so any {EFFORT} but none only turns it on.")
        return others
    place = LEVELS.index(wanted) + 0.1  # of two that are as near, the higher
    nearest = sorted(LEVELS, key=lambda level: abs(LEVELS.index(level) - place))
    level = next((level for level in nearest if accepts(others | {EFFORT: level})), wanted)
    if level != wanted:
        tell(f"This chat template has no {EFFORT} {wanted}, so it gets {level}.")
    return others | {EFFORT: level}
