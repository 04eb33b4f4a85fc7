"""How far a prompt has been read, and how long the rest will take."""

from itertools import pairwise, takewhile
from typing import NamedTuple

from kvchat.cache.compressing import CompressingStrategy
from kvchat.cache.sequence import Sequence
from kvchat.cache.strategy import Strategy
from kvchat_weights.shapes import parameter_count

from .request import Request

ATTENTION_COST = 1.5  # of a multiply-add in attention, against one in a matrix product


class Progress(NamedTuple):
    read: int
    total: int
    seconds_left: float | None  # None until a first chunk has been timed


def progress_of(request: Request, strategy: Strategy) -> Progress:
    """A token takes longer the deeper it lies, so the time so far is scaled by the work, and not by the tokens."""
    total = len(request.prompt_ids)
    read = min(request.prefilled_tokens, total)
    before, so_far, in_all = (_work(strategy, length) for length in (read - request.computed_tokens, read, total))
    if isinstance(strategy, CompressingStrategy):  # each stretch is read again, in its trial
        before, so_far, in_all = 0, request.computed_tokens + request.tried_tokens, _tokens_to_run(request, strategy)
    if so_far <= before or not request.prefill_s:
        return Progress(read, total, None)
    return Progress(read, total, request.prefill_s * max(in_all - so_far, 0) / (so_far - before))


def _tokens_to_run(request: Request, strategy: CompressingStrategy) -> int:
    total = len(request.prompt_ids)
    cached = request.prefilled_tokens - request.computed_tokens
    ends = [0, *takewhile(total.__gt__, strategy.shareable_points(Sequence(0, file_ends=request.file_ends)))]
    left = [(end - start, end) for start, end in pairwise(ends) if end > cached]
    return total - cached + sum(length * len(strategy.trial_gaps(end + length)) for length, end in left)


def _work(strategy: Strategy, length: int) -> float:
    """In multiply-adds, for a text's first tokens."""
    config = strategy.model.config
    tables = config.vocab_size * config.hidden_size * (1 if config.tied else 2)
    work: float = length * (parameter_count(config, for_one_token=True) - tables)
    for mixer in config.attention_layers.values():
        seen = min(length, mixer.window or length, strategy.capacity)
        pairs = seen * (length - seen / 2)  # of a query and a key
        work += ATTENTION_COST * pairs * 2 * mixer.heads * mixer.head_dim
    return work
