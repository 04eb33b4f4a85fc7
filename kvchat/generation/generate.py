"""The decode loop: prefill what is not cached, then sample and step until a reply ends."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvchat.cache.strategy import Sequence, Strategy, common_prefix
from kvchat.text.streaming import StopFilter, StreamDecoder

from .drafting import Drafter
from .sampling import Sampler, draw


@dataclass(eq=False)
class Reply:
    """One reply while it is being written."""

    prompt_ids: list[int]
    sampler: Sampler
    decoder: StreamDecoder
    stops: StopFilter
    eos_ids: frozenset[int]
    most_tokens: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # of the text
    finish_reason: str | None = None
    cached_tokens: int = 0
    prefill_s: float = 0.0
    decode_s: float = 0.0

    def accept(self, token: int, logprob: float) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token not in self.eos_ids:
            self.pieces.append(self.stops.push(self.decoder.push(token)))
        if token in self.eos_ids or self.stops.stopped:
            self.finish("stop")
        elif len(self.token_ids) == self.most_tokens:
            self.finish("length")

    def finish(self, reason: str) -> None:
        self.pieces.append(self.stops.push(self.decoder.flush()) + self.stops.flush())
        self.finish_reason = "stop" if self.stops.stopped else reason


class Row(NamedTuple):
    sequence: Sequence
    reply: Reply


def prefill(strategy: Strategy, rows: list[Row]) -> Tensor:
    """Keeps whatever each sequence already holds of its prompt. Returns [rows, vocab]."""
    started, computed = time.perf_counter(), [sequence.computed for sequence, _ in rows]
    for sequence, reply in rows:
        # The last token is always computed: its logits are not cached.
        strategy.truncate(sequence, common_prefix(sequence.tokens, reply.prompt_ids[:-1]))
    logits = strategy.prefill([row.sequence for row in rows], [reply.prompt_ids[len(seq) :] for seq, reply in rows])
    for (sequence, reply), before in zip(rows, computed):
        reply.cached_tokens = len(reply.prompt_ids) - (sequence.computed - before)
    sample(strategy, [row.reply for row in rows], logits)
    for _, reply in rows:
        reply.prefill_s = time.perf_counter() - started
    return logits


def sample(strategy: Strategy, replies: list[Reply], logits: Tensor) -> None:
    choices = draw([reply.sampler for reply in replies], logits, strategy.model.backend.sample_kernel)
    for reply, choice in zip(replies, choices):
        reply.accept(*choice)


def step(strategy: Strategy, rows: list[Row]) -> None:
    """One more token for each row. A reply's last token is sampled but not yet cached."""
    started = time.perf_counter()
    logits = strategy.step([row.sequence for row in rows], [row.reply.token_ids[-1:] for row in rows])
    sample(strategy, [row.reply for row in rows], logits[:, 0])
    for _, reply in rows:
        reply.decode_s += time.perf_counter() - started


def speculate(strategy: Strategy, row: Row, drafter: Drafter) -> None:
    """One step over the last token and some guesses: one more token, and another for each right guess."""
    started, (sequence, reply) = time.perf_counter(), row
    tokens = reply.prompt_ids + reply.token_ids
    drafts = drafter.propose(tokens, room=reply.most_tokens - len(reply.token_ids) - 1)
    logits, accepted = strategy.step([sequence], [tokens[-1:] + drafts])[0], 0
    sample(strategy, [reply], logits[:1])
    while accepted < len(drafts) and reply.token_ids[-1] == drafts[accepted] and not reply.finish_reason:
        accepted += 1
        sample(strategy, [reply], logits[accepted : accepted + 1])
    strategy.truncate(sequence, len(tokens) + accepted)
    drafter.learn(len(drafts), accepted)
    reply.decode_s += time.perf_counter() - started
