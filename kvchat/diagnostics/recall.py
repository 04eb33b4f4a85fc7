"""Plants facts through a text, and makes the questions that ask for them."""

import random
from collections.abc import Callable

from kvchat.cache.sequence import common_prefix
from kvchat.core.errors import UsageError
from kvchat.core.wording import counted

from .workloads import Encode, Quiz

# Unless the number of facts is given.
_TOKENS_FOR_A_FACT = 64  # of text, at least
_MOST_FACTS = 16

_SEARCHED_TOKENS = 30  # for the end of a sentence
_OWNERS = """
    baker pilot tailor doctor farmer painter sailor judge miner singer driver hunter banker teacher butcher gardener
    lawyer nurse plumber dentist actor poet soldier barber chef dancer priest mayor waiter writer architect carpenter
    engineer librarian mechanic merchant musician scientist shepherd student surgeon captain clerk coach detective
    diver editor fisherman florist grocer guard historian inventor janitor jeweler king queen knight magician manager
    monk photographer physicist porter potter prince professor ranger reporter sculptor secretary senator sheriff spy
    tourist translator tutor weaver wizard accountant admiral ambassador archer astronaut astronomer athlete bartender
    beekeeper biologist bishop blacksmith boxer brewer builder butler cashier chemist clown cobbler colonel comedian
    composer conductor courier cowboy curator cyclist designer diplomat director drummer duke economist electrician
    emperor explorer firefighter geologist golfer governor guitarist innkeeper jockey juggler landlord lifeguard
    locksmith maid mason mathematician messenger midwife nanny novelist pharmacist philosopher pianist pirate postman
    president programmer publisher referee sergeant swimmer therapist trader treasurer violinist welder wrestler
"""
_SENTENCE_PARTS = (
    ("In the morning", "At noon", "After the rain", "Before dark", "On most days", "Now and then", "All winter"),
    ("the river", "a cold wind", "the old road", "a thin mist", "the light", "a narrow path", "the smoke"),
    ("runs past", "reaches", "goes round", "crosses", "comes down to", "turns towards", "stops short of"),
    ("the mill.", "the low fields.", "a stone bridge.", "the village.", "the dark woods.", "an empty barn."),
)


def filler(sentences: int, window: int = 0) -> str:
    """Dull prose, for when no text is given."""
    draw = random.Random(window)
    return " ".join(draw.choice(part) for _ in range(sentences) for part in _SENTENCE_PARTS)


def plant(
    text: list[int], encode: Encode, decode: Callable[[list[int]], str], count: int | None = None, window: int = 0
) -> Quiz:
    """The facts are evenly spread, and push out the text's last tokens, so its length stays."""
    facts = []
    questions = []
    for owner, number in _secrets(count or min(len(text) // _TOKENS_FOR_A_FACT, _MOST_FACTS), window):
        opening = f"The secret number of the {owner} is"
        facts.append(_following(".", f" {opening} {number}.", encode))
        question = f"\n\nWhat is the secret number of the {owner}? As the text says: {opening}"
        questions.append((_following(".", question, encode), _following(opening, f" {number}", encode)))
    displaced = sum(map(len, facts))
    room = len(text) - displaced
    problem = f"A text of {counted(len(text), 'token')} is too short to plant"
    if not facts:
        raise UsageError(f"{problem} facts in. Raise --depth.")
    if room < len(facts):
        needed = displaced + len(facts)
        raise UsageError(f"{problem} {counted(len(facts), 'fact')} in. Raise --depth to {needed}, or lower --facts.")

    planted: list[int] = []
    taken = 0
    for index, fact in enumerate(facts):
        middle = room * (2 * index + 1) // (2 * len(facts))
        near = range(middle + 1, min(middle + _SEARCHED_TOKENS, room * (index + 1) // len(facts)))
        stop = next((at for at in near if decode([text[at - 1]]).endswith((".", "\n"))), middle + 1)
        planted += text[taken:stop] + fact
        taken = stop
    return Quiz(planted + text[taken:room], questions, displaced)


def _secrets(count: int, window: int) -> list[tuple[str, int]]:
    """Owners and their numbers, all different. Each window goes on with the owners where the last one stopped."""
    known = _OWNERS.split()
    if count > len(known):
        raise UsageError(f"A text takes at most {len(known)} facts. Lower --facts, and raise --windows for more.")
    owners = [known[(window * count + index) % len(known)] for index in range(count)]
    return list(zip(owners, random.Random(window).sample(range(10_000, 100_000), count)))


def _following(before: str, text: str, encode: Encode) -> list[int]:
    """The ids that a text has in the middle of another: without BOS, and with no space added."""
    joined = encode(before + text)
    return joined[common_prefix(encode(before), joined) :]
