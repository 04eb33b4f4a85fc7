"""The tokens that a comparison feeds to every strategy."""

import random
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kvchat.cache.sequence import common_prefix
from kvchat.cache.strategy import Strategy
from kvchat.core.errors import CacheFullError
from kvchat.core.naming import naming

MAX_STEPS_OF_A_TURN = 64

Tokens = list[list[int]]  # a row for each sequence
Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Quiz:
    text: list[int]
    questions: list[tuple[list[int], list[int]]]  # each with its answer
    displaced: int = 0  # how many last tokens of the original text the facts have pushed out

    @property
    def length(self) -> int:
        return len(self.text) + max(len(question) + len(answer) for question, answer in self.questions)


@dataclass(frozen=True)
class Workload:
    context: Tokens  # cached before the clock starts
    prompts: Tokens  # one timed prefill
    steps: Tokens  # timed, one token of each row at a time
    is_scored: bool = False  # whether the steps are a real text's, which the model should predict
    quiz: Quiz | None = None
    later_windows: tuple["Workload", ...] = ()  # other stretches of the same shape, which are judged but not timed

    @property
    def windows(self) -> tuple["Workload", ...]:
        return self, *self.later_windows

    @property
    def depth(self) -> int:
        """A scored text's timed prefill is the end of its context."""
        return len(self.context[0]) + (len(self.prompts[0]) if self.is_scored else 0)

    @property
    def length(self) -> int:
        return max(sum(map(len, row)) for row in zip(self.context, self.prompts, self.steps))


def synthetic(
    vocab: int, prompt_tokens: int, steps: int, depth: int = 0, batch: int = 1, shared: int = 0, ragged: bool = False
) -> Workload:
    """Prompts are `shared` common tokens, then `prompt_tokens` of their own, or fewer if `ragged`."""

    def draw(name: str, count: int) -> list[int]:  # a longer draw extends a shorter one
        return random.Random(name).choices(range(min(100, vocab // 2), min(30000, vocab)), k=count)

    lengths = [max(prompt_tokens * (batch - row) // batch, 1) if ragged else prompt_tokens for row in range(batch)]
    return Workload(
        context=[draw(f"context {row}", depth) for row in range(batch)],
        prompts=[draw("shared", shared) + draw(f"prompt {row}", length) for row, length in enumerate(lengths)],
        steps=[draw(f"steps {row}", steps) for row in range(batch)],
    )


def first_tokens(text: str, count: int, encode: Encode) -> list[int]:
    """Fewer if the text has no more."""
    return encode(_beginning(text, count, encode))[:count]


def _beginning(text: str, count: int, encode: Encode) -> str:
    """Has little more than so many tokens, since a long text is slow to tokenize, or is refused."""
    characters = 8 * count + 1000
    # The last tokens of a part may not be those of the whole.
    while characters < len(text) and len(encode(text[:characters])) < count + 100:
        characters *= 2
    return text[:characters]


def stretches(text: str, length: int, encode: Encode) -> Iterator[list[int]]:
    """They follow one another, and each is tokenized as a text of its own, with any BOS."""
    while text and len(ids := first_tokens(text, length, encode)) == length:
        yield ids
        text = text[_end_of(ids, text, encode) :]


def _end_of(ids: list[int], text: str, encode: Encode) -> int:
    """The character at which the text's first tokens end. Decoding them would leave out control tokens."""
    stops = range(1, len(_beginning(text, len(ids), encode)) + 1)
    return 1 + bisect_left(stops, True, key=lambda stop: encode(text[:stop])[: len(ids)] == ids)


def passage(ids: list[int], depth: int, prompt_tokens: int, steps: int) -> Workload:
    stop = depth + prompt_tokens
    return Workload([ids[:depth]], [ids[depth:stop]], [ids[stop : stop + steps]])


def scored(ids: list[int], depth: int, prompt_tokens: int, steps: int) -> Workload:
    """Nothing predicts a text's first token, so that one is always context."""
    depth = max(depth, 1)
    timed = min(prompt_tokens, depth)
    return replace(passage(ids, depth - timed, timed, steps), is_scored=True)


def greedy_continuation(strategy: Strategy, prompt: list[int], count: int) -> list[int]:
    """All strategies are fed these tokens. If each chose its own, their texts could diverge at a near-tie."""
    sequence = strategy.open()
    try:
        tokens = [int(strategy.prefill([sequence], [prompt]).argmax())]
        while len(tokens) < count:
            tokens.append(int(strategy.step([sequence], [tokens[-1:]]).argmax()))
    finally:
        strategy.close(sequence)
    return tokens


def require_fits(length: int, context: int) -> None:
    if length > context:
        remedy = naming("Raise {context}, or lower --depth, --prompt-tokens or {max_tokens}.")
        raise CacheFullError(naming("The workload has {} tokens, but the context is {}. {}", length, context, remedy))


def continued(strategy: Strategy, prompt: list[int], steps: int, room: int) -> Workload:
    require_fits(len(prompt) + steps, room)
    return Workload([[]], [prompt], [greedy_continuation(strategy, prompt, steps)])


def last_turn(messages: list[dict[str, str]], encode: Callable[..., list[int]], context: int) -> Workload:
    """A chat's earlier turns are the context, its last question is the prompt, and the reply gives the steps."""

    def through_reply(turns: list[dict[str, str]]) -> list[int]:
        return encode(turns[:-1], assistant_prefix=turns[-1]["content"])

    whole = through_reply(messages)
    prompt = encode(messages[:-1])
    reply_start = common_prefix(prompt, whole)
    question_start = 0
    if len(messages) > 2:
        question_start = common_prefix(through_reply(messages[:-2]), prompt[: reply_start - 1])
    require_fits(reply_start + 1, context)
    reply_stop = min(reply_start + MAX_STEPS_OF_A_TURN, context)
    return Workload([whole[:question_start]], [whole[question_start:reply_start]], [whole[reply_start:reply_stop]])
