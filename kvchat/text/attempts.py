"""Tries messages on a chat template, repaired if need be, and finds out which of them it drops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .messages import Message
from .repairs import Repair, versions_of

PROBE = "73190462"  # stands for a message; no template would change these digits, or write them by itself

Ask = Callable[[Sequence[Message]], dict[str, str]]  # answers as Sandbox.render() does


class Attempt(NamedTuple):
    messages: Sequence[Message]
    repairs: list[Repair]
    answer: dict[str, str]
    lost: list[int]  # the indices of the messages that the text lacks


def best_attempt(messages: Sequence[Message], ask: Ask) -> Attempt:
    """The least repaired that the template takes, if possible with all its system messages; or else the first."""
    attempts = []
    for version, repairs in versions_of(messages):
        answer = ask(version)
        attempt = Attempt(version, repairs, answer, _left_out(version, answer, ask))
        if "text" in answer and all(version[index]["role"] != "system" for index in attempt.lost):
            return attempt
        attempts.append(attempt)
        if "broken" in answer:  # perhaps by running out of time, which every further attempt would take too
            break
    return next((attempt for attempt in attempts if "text" in attempt.answer), attempts[0])


def _left_out(messages: Sequence[Message], answer: dict[str, str], ask: Ask) -> list[int]:
    """Which messages the template drops. It may also just edit one, so each suspect is tried again as a probe."""
    if "text" not in answer:
        return []
    probes = {}
    for index, message in enumerate(messages):
        content = message["content"].strip()
        # A short text may be there by chance.
        if content and (len(content) < 20 or content not in answer["text"]):
            probes[index] = f"{PROBE}{index:07}"
    if not probes:
        return []
    probed = [{**message, "content": probes.get(index, message["content"])} for index, message in enumerate(messages)]
    text = ask(probed).get("text")
    return [index for index, probe in probes.items() if text is not None and probe not in text]
