"""Draws a token for every row in one graph. For the same random number it gives the token that torch_sampler.py gives.

The vocabulary is cut into blocks, so that many multiprocessors share a row. Only top-k and top-p need a sort.
"""

from collections.abc import Hashable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvchat.backends.sampling_rule import SampleInput

from .graphs import Buffers, Graphs
from .staging import bucket

BLOCK = 2048
LOWEST = tl.constexpr(-3e38)  # finite, so that a block of banned tokens makes no NaN
# The columns of the settings, of a block's tops, and of its sums.
TEMPERATURE, TOP_K, TOP_P, MIN_P, DRAW, SETTINGS = map(tl.constexpr, range(6))
TOP_SCORE, TOP_TOKEN, TOP_LOGIT, EXP_SUM, TOPS = map(tl.constexpr, range(5))
BEFORE_MIN_P, AFTER_MIN_P, SUMS = map(tl.constexpr, range(3))


@triton.jit
def tops_kernel(
    logits: tl.tensor, scores: tl.tensor, tops: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own_scores = tl.load(scores + row * VOCAB + tokens, mask=tokens < VOCAB, other=-float("inf"))
    own_logits = tl.load(logits + row * VOCAB + tokens, mask=tokens < VOCAB, other=-float("inf"))
    top_score = tl.max(own_scores)
    top_logit = tl.maximum(tl.max(own_logits), LOWEST)
    to = tops + (row * tl.num_programs(1) + tl.program_id(1)) * TOPS
    tl.store(to + TOP_SCORE, top_score)
    tl.store(to + TOP_TOKEN, tl.min(tl.where(own_scores == top_score, tokens, VOCAB - 1)).to(tl.float32))
    tl.store(to + TOP_LOGIT, top_logit)
    tl.store(to + EXP_SUM, tl.sum(tl.exp(own_logits - top_logit)))


@triton.jit
def _by_block(
    table: tl.tensor, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr, other: tl.constexpr
) -> tl.tensor:
    """One column of this row's blocks."""
    blocks = tl.arange(0, PADDED)
    return tl.load(table + (tl.program_id(0) * BLOCKS + blocks) * WIDTH, mask=blocks < BLOCKS, other=other)


@triton.jit
def _weights(
    scores: tl.tensor, ranked: tl.tensor, order: tl.tensor, setting: tl.tensor, top: tl.tensor, block: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Relative to the likeliest token, after top-k. With top-p they run from likely to unlikely, else by token."""
    first = tl.program_id(0) * VOCAB
    places = block * BLOCK + tl.arange(0, BLOCK)
    kept = places < VOCAB
    values = tl.load(scores + first + places, mask=kept, other=0.0)
    if ranked is not None:
        last = tl.load(setting + TOP_K).to(tl.int32) - 1
        if tl.load(setting + TOP_P) < 1:
            values = tl.load(ranked + first + places, mask=kept, other=0.0)
            kept = places <= last
        else:
            lowest = tl.load(ranked + first + last)
            kept &= (values > lowest) | ((values == lowest) & (places <= tl.load(order + first + last)))
    temperature = tl.load(setting + TEMPERATURE)
    return tl.where(
        kept, tl.exp((tl.where(kept, values, top) - top) / tl.where(temperature > 0, temperature, 1.0)), 0.0
    )


@triton.jit
def sums_kernel(
    scores: tl.tensor, ranked: tl.tensor, order: tl.tensor, settings: tl.tensor, tops: tl.tensor, sums: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    setting = settings + tl.program_id(0) * SETTINGS
    top = tl.max(_by_block(tops + TOP_SCORE, TOPS, BLOCKS, PADDED, LOWEST))
    weights = _weights(scores, ranked, order, setting, top, tl.program_id(1), VOCAB, BLOCK)
    to = sums + (tl.program_id(0) * BLOCKS + tl.program_id(1)) * SUMS
    tl.store(to + BEFORE_MIN_P, tl.sum(weights))
    tl.store(to + AFTER_MIN_P, tl.sum(tl.where(weights >= tl.load(setting + MIN_P), weights, 0.0)))


@triton.jit
def _reach(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first weight at which the running total reaches the target, and that total before and after it.

    If rounding leaves the total short, it is the last weight above zero.
    """
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    place = tl.min(tl.where((tl.cumsum(weights) >= target) & (weights > 0), places, last))
    before = tl.sum(tl.where(places < place, weights, 0.0))
    return place, before, before + tl.sum(tl.where(places == place, weights, 0.0))


@triton.jit
def _search(
    scores: tl.tensor, ranked: tl.tensor, order: tl.tensor, setting: tl.tensor, top: tl.tensor,
    block_sums: tl.tensor, target: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where the running total of a whole row reaches the target, and what it is then."""
    block, earlier, _ = _reach(block_sums, target)
    weights = _weights(scores, ranked, order, setting, top, block, VOCAB, BLOCK)
    weights = tl.where(weights >= tl.load(setting + MIN_P), weights, 0.0)
    place, _, total = _reach(weights, target - earlier)
    return block * BLOCK + place, earlier + total


@triton.jit
def pick_kernel(
    logits: tl.tensor, scores: tl.tensor, ranked: tl.tensor, order: tl.tensor, settings: tl.tensor, tops: tl.tensor,
    sums: tl.tensor, out: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """Whatever the logits hold, NaN included, the token is one of the vocabulary: the next pass reads it unchecked."""
    row = tl.program_id(0)
    setting = settings + row * SETTINGS
    top_scores = _by_block(tops + TOP_SCORE, TOPS, BLOCKS, PADDED, LOWEST)
    top = tl.max(top_scores)
    if tl.load(setting + TEMPERATURE) == 0:
        top_tokens = _by_block(tops + TOP_TOKEN, TOPS, BLOCKS, PADDED, VOCAB - 1).to(tl.int32)
        token = tl.min(tl.where(top_scores == top, top_tokens, VOCAB - 1))
    else:
        block_sums = _by_block(sums + AFTER_MIN_P, SUMS, BLOCKS, PADDED, 0)
        total = tl.sum(block_sums)
        top_p = tl.load(setting + TOP_P)
        last = tl.full((), VOCAB - 1, tl.int32)
        if top_p < 1:
            nucleus = top_p * tl.sum(_by_block(sums + BEFORE_MIN_P, SUMS, BLOCKS, PADDED, 0))
            last, total = _search(scores, ranked, order, setting, top, block_sums, nucleus, VOCAB, BLOCK)
        target = total * tl.load(setting + DRAW)
        token, _ = _search(scores, ranked, order, setting, top, block_sums, target, VOCAB, BLOCK)
        token = tl.minimum(token, last)
        if order is not None:
            token = tl.where(top_p < 1, tl.load(order + row * VOCAB + token).to(tl.int32), token)

    top_logits = _by_block(tops + TOP_LOGIT, TOPS, BLOCKS, PADDED, LOWEST)
    top_logit = tl.max(top_logits)
    exp_sum = tl.sum(_by_block(tops + EXP_SUM, TOPS, BLOCKS, PADDED, 0) * tl.exp(top_logits - top_logit))
    tl.store(out + row * 2, token.to(tl.float32))
    tl.store(out + row * 2 + 1, tl.load(logits + row * VOCAB + token) - top_logit - tl.log(exp_sum))


def sample(logits: Tensor, scores: Tensor, settings: Tensor, sorts: bool) -> Tensor:
    """[rows, token and log-probability]"""
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, BLOCK)
    sizes = (vocab, BLOCK, blocks, triton.next_power_of_2(blocks))
    tops = logits.new_empty(rows, blocks, TOPS.value)
    sums = logits.new_empty(rows, blocks, SUMS.value)
    out = logits.new_empty(rows, 2)
    ranked, order = scores.sort(descending=True, stable=True) if sorts else (None, None)
    tops_kernel[(rows, blocks)](logits, scores, tops, vocab, BLOCK)
    sums_kernel[(rows, blocks)](scores, ranked, order, settings, tops, sums, *sizes)
    pick_kernel[(rows,)](logits, scores, ranked, order, settings, tops, sums, out, *sizes, num_warps=8)
    return out


class GraphSampler:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs = Graphs(device)
        self._inputs: dict[Hashable, tuple[Buffers, Tensor, Tensor]] = {}

    def __call__(self, inputs: Sequence[SampleInput]) -> Tensor:
        """The next call overwrites the result."""
        rows = bucket(len(inputs))
        vocab = len(inputs[0].logits)
        padding = [_greedy(vocab)] * (rows - len(inputs))
        settings = torch.tensor([_settings(each, vocab) for each in inputs] + padding)
        sorts = bool(((settings[:, TOP_K.value] < vocab) | (settings[:, TOP_P.value] < 1)).any())
        has_scores = any(each.scores is not each.logits for each in inputs)

        key = (rows, vocab, sorts, has_scores)
        if key not in self._inputs:
            logits = torch.zeros(rows, vocab, device=self._device)
            self._inputs[key] = Buffers([settings], self._device), logits, logits.clone() if has_scores else logits
        buffers, logits, scores = self._inputs[key]
        buffers.upload([settings])
        torch.stack([each.logits for each in inputs], out=logits[: len(inputs)])
        if has_scores:
            torch.stack([each.scores for each in inputs], out=scores[: len(inputs)])
        return self._graphs.run(key, lambda _: sample(logits, scores, buffers.tensors[0], sorts))[: len(inputs)]


def _greedy(vocab: int) -> list[float]:
    return [0.0, vocab, 1.0, 0.0, 1.0]


def _settings(sample_input: SampleInput, vocab: int) -> list[float]:
    temperature, top_k, top_p, min_p = sample_input.rule
    if not temperature:
        return _greedy(vocab)
    return [temperature, min(top_k or vocab, vocab), top_p, min_p, sample_input.draw]
