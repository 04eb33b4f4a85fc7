"""Tries messages on a chat template, repaired if need be, and finds out what it drops of them."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from .messages import Message
from .repairs import FOLD_SYSTEM_PROMPT, REPAIRS, Repair, apply_repairs

PROBE = "73190462"  # stands for a message; no template would change these digits, or write them by itself

Ask = Callable[[Sequence[Message]], dict[str, str]]  # answers as Sandbox.render() does


class Loss(NamedTuple):
    place: int  # of the message
    what: str  # its role, or "call" for one of its calls


class Attempt(NamedTuple):
    messages: Sequence[Message]
    repairs: list[Repair]
    answer: dict[str, str]
    losses: list[Loss]

    @property
    def merits(self) -> tuple[bool, ...]:
        """The weightiest first. No repair brings back a message of another role."""
        lost = {loss.what for loss in self.losses}
        return "broken" not in self.answer, "text" in self.answer, "system" not in lost, "call" not in lost


def best_attempt(messages: Sequence[Message], ask: Ask) -> Attempt:
    """If they need any repair, makes all, and then takes back each one that does not help."""

    def attempt(repairs: Collection[Repair]) -> Attempt:
        version, made = apply_repairs(messages, repairs)
        answer = ask(version)
        return Attempt(version, made, answer, _losses(version, ask) if "text" in answer else [])

    plain = attempt(())
    # A template that broke may have run out of time, which every further attempt would take too.
    if all(plain.merits) or "broken" in plain.answer:
        return plain
    best = attempt(REPAIRS)
    # Folding comes first, since it can do harm: some templates demand a system prompt.
    for repair in sorted(best.repairs, key=lambda repair: repair != FOLD_SYSTEM_PROMPT):
        if "broken" in best.answer:
            break
        others = [each for each in best.repairs if each != repair]
        without = attempt(others) if others else plain
        if "text" in without.answer and without.merits >= best.merits:
            best = without
    is_plain_better = plain.merits > best.merits or (plain.merits == best.merits and "text" in plain.answer)
    return plain if is_plain_better else best  # of two refusals, the latter names what no repair removes


def _losses(messages: Sequence[Message], ask: Ask) -> list[Loss]:
    """A template may edit a text that it keeps, so a probe stands in for each content and each call's name."""
    probes: dict[str, Loss] = {}

    def probe(place: int, what: str) -> str:
        text = f"{PROBE}{len(probes):07}"
        probes[text] = Loss(place, what)
        return text

    probed = []
    for place, message in enumerate(messages):
        changes: dict[str, Any] = {}
        if message["content"].strip():
            changes["content"] = probe(place, message["role"])
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [
                {**call, "function": {**call["function"], "name": probe(place, "call")}} for call in calls
            ]
        probed.append({**message, **changes})
    text = ask(probed).get("text")
    if text is None:
        return []
    written = set(re.findall(rf"{PROBE}\d{{7}}", text))
    return [loss for each, loss in probes.items() if each not in written]
