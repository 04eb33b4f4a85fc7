"""The same tokens through several strategies: speed, memory, and agreement with recomputation."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvchat.cache.strategy import Strategy, common_prefix
from kvchat.models.llama import Model

from .recompute import recompute

# The mean KL, in nats, above which rounding to this type cannot explain a difference.
KL_LIMITS = {"f32": 1e-6, "f16": 1e-4, "bf16": 5e-3}

Tokens = list[list[int]]  # a row for each sequence


@dataclass(frozen=True)
class Workload:
    context: Tokens  # cached before the clock starts
    prompts: Tokens  # one timed prefill
    steps: Tokens  # timed, one token of each row at a time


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


def greedy_continuation(strategy: Strategy, prompt: list[int], count: int) -> list[int]:
    """What all strategies are then fed: left to themselves, their texts could part at a near-tie."""
    sequence = strategy.open()
    try:
        tokens = [int(strategy.prefill([sequence], [prompt]).argmax())]
        while len(tokens) < count:
            tokens.append(int(strategy.step([sequence], [tokens[-1:]]).argmax()))
    finally:
        strategy.close(sequence)
    return tokens


@dataclass(frozen=True)
class Result:
    strategy: str
    backend: str
    prefill_tok_s: float
    decode_tok_s: float
    ttft_s: float
    kv_reserved_bytes: int
    kv_used_bytes: int
    kv_read_bytes_per_token: int
    max_logit_diff: float
    kl: float
    top1_agreement: float
    depth: int
    prefill_spread: float  # (slowest - fastest) / median
    decode_spread: float
    kl_limit: float | None  # None for an approximate run

    @property
    def agrees(self) -> bool:
        return self.kl_limit is None or self.kl <= self.kl_limit


class Contender:
    """One strategy, and the sequences that it keeps from run to run."""

    def __init__(self, strategy: Strategy, batch: int) -> None:
        self.strategy = strategy
        self.sequences = [strategy.open() for _ in range(batch)]

    def run(self, workload: Workload, logits: list[Tensor] | None = None) -> tuple[float, float]:
        """Seconds of prefill and of decoding. Fills `logits` with [batch, 1, vocab] for each pass."""
        strategy, sequences = self.strategy, self.sequences
        for sequence, context in zip(sequences, workload.context):
            strategy.truncate(sequence, common_prefix(sequence.tokens, context))
            if len(sequence) < len(context):
                strategy.prefill([sequence], [context[len(sequence) :]])
        strategy.forget()

        def wait_for(result: Tensor) -> float:
            float(result[0, 0, 0])  # a GPU may still be working
            if logits is not None:
                logits.append(result.to("cpu", copy=True))
            return time.perf_counter()

        started = time.perf_counter()
        prefilled = finished = wait_for(strategy.prefill(sequences, workload.prompts)[:, None])
        for column in zip(*workload.steps):
            finished = wait_for(strategy.step(sequences, [[token] for token in column]))
        return prefilled - started, finished - prefilled


def rounds(contenders: int, workload: Workload, repeats: int) -> int:
    """How often compare() reports progress."""
    return len(workload.prompts) + contenders * (1 + repeats)


def compare(
    contenders: list[Contender], workload: Workload, repeats: int, starting: Callable[[str], object] = lambda _: None
) -> list[Result]:
    expected = _recomputed(contenders[0].strategy.model, workload, starting)
    agreements, times = {}, {contender: list[tuple[float, float]]() for contender in contenders}
    for contender in contenders:
        starting(f"checking {contender.strategy}")  # and warming it up
        contender.run(workload, logits := list[Tensor]())
        agreements[contender] = _agreement(expected, torch.cat(logits, dim=1))
    for repeat in range(repeats):
        for contender in reversed(contenders) if repeat % 2 else contenders:
            starting(f"timing {contender.strategy}")
            times[contender].append(contender.run(workload))
    return [_result(each.strategy, workload, times[each], agreements[each]) for each in contenders]


def _recomputed(model: Model, workload: Workload, starting: Callable[[str], object]) -> Tensor:
    rows = []
    for context, prompt, steps in zip(workload.context, workload.prompts, workload.steps):
        starting("recomputing without a cache")
        rows.append(recompute(model, context + prompt + steps, outputs=len(steps) + 1).cpu())
    return torch.stack(rows)


def _agreement(expected: Tensor, actual: Tensor) -> tuple[float, float, float]:
    divergences = []
    for want, got in zip(expected, actual):
        p, q = want.double().log_softmax(-1), got.double().log_softmax(-1)
        divergences.append((p.exp() * (p - q)).sum(-1).mean())
    top1 = (expected.argmax(-1) == actual.argmax(-1)).double().mean()
    return float((expected - actual).abs().max()), float(torch.stack(divergences).mean().clamp(min=0)), float(top1)


def kl_limit(strategy: Strategy) -> float | None:
    """Set by the coarser of the cache's and the back end's types."""
    types = (strategy.kv_dtype, strategy.model.backend.precision)
    if strategy.approximate or strategy.model.backend.quantize != "none" or strategy.kv_dtype == "q8":
        return None
    return max(KL_LIMITS[each] for each in types)


def _result(
    strategy: Strategy, workload: Workload, times: list[tuple[float, float]], agreement: tuple[float, float, float]
) -> Result:
    prefills, decodes = zip(*times)
    prefill, decode, usage = statistics.median(prefills), statistics.median(decodes), strategy.usage()
    return Result(
        str(strategy),
        strategy.model.backend.name,
        sum(map(len, workload.prompts)) / prefill,
        sum(map(len, workload.steps)) / decode,
        prefill,
        usage.reserved,
        usage.used,
        usage.read // len(workload.steps),
        *agreement,
        depth=len(workload.context[0]),
        prefill_spread=(max(prefills) - min(prefills)) / prefill,
        decode_spread=(max(decodes) - min(decodes)) / decode,
        kl_limit=kl_limit(strategy),
    )
