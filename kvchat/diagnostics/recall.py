"""Plants facts through a text, and makes the questions that ask for them."""

import random
from collections.abc import Callable

from kvchat.cache.sequence import common_prefix
from kvchat.core.errors import UsageError
from kvchat.core.wording import counted

from .workloads import Encode, Quiz

TOKENS_FOR_A_FACT = 64  # of text, at least
_SEARCHED_TOKENS = 30  # for the end of a sentence
_OWNERS = (
    *("baker", "pilot", "tailor", "doctor", "farmer", "painter", "sailor", "judge"),
    *("miner", "singer", "driver", "hunter", "banker", "teacher", "butcher", "gardener"),
)
_SENTENCE_PARTS = (
    ("In the morning", "At noon", "After the rain", "Before dark", "On most days", "Now and then", "All winter"),
    ("the river", "a cold wind", "the old road", "a thin mist", "the light", "a narrow path", "the smoke"),
    ("runs past", "reaches", "goes round", "crosses", "comes down to", "turns towards", "stops short of"),
    ("the mill.", "the low fields.", "a stone bridge.", "the village.", "the dark woods.", "an empty barn."),
)


def filler(sentences: int) -> str:
    """Dull prose, for when no text is given."""
    draw = random.Random(0)
    return " ".join(draw.choice(part) for _ in range(sentences) for part in _SENTENCE_PARTS)


def plant(text: list[int], encode: Encode, decode: Callable[[list[int]], str]) -> Quiz:
    """The facts are evenly spread, and push out the text's last tokens, so its length stays."""
    draw = random.Random(0)
    facts = []
    questions = []
    for owner in _OWNERS[: len(text) // TOKENS_FOR_A_FACT]:
        opening = f"The secret number of the {owner} is"
        number = f" {draw.randrange(10_000, 100_000)}"
        facts.append(_following(".", f" {opening}{number}.", encode))
        question = f"\n\nWhat is the secret number of the {owner}? As the text says: {opening}"
        questions.append((_following(".", question, encode), _following(opening, number, encode)))
    room = len(text) - sum(map(len, facts))
    if not facts or room < len(facts):
        raise UsageError(f"A text of {counted(len(text), 'token')} is too short to plant facts in. Raise --depth.")

    planted: list[int] = []
    taken = 0
    for index, fact in enumerate(facts):
        middle = room * (2 * index + 1) // (2 * len(facts))
        near = range(middle + 1, min(middle + _SEARCHED_TOKENS, room * (index + 1) // len(facts)))
        stop = next((at for at in near if decode([text[at - 1]]).endswith((".", "\n"))), middle + 1)
        planted += text[taken:stop] + fact
        taken = stop
    return Quiz(planted + text[taken:room], questions)


def _following(before: str, text: str, encode: Encode) -> list[int]:
    """The ids that a text has in the middle of another: without BOS, and with no space added."""
    joined = encode(before + text)
    return joined[common_prefix(encode(before), joined) :]
