"""The same tokens through several strategies: speed, memory, and agreement with recomputation."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvchat.cache import snapshot
from kvchat.cache.sequence import Sequence, common_prefix, reusable
from kvchat.cache.sizing import attach_beside
from kvchat.cache.strategy import Strategy
from kvchat.models.llama import Model

from .recompute import recompute
from .workloads import Workload

# The mean KL, in nats, above which rounding to this type cannot explain a difference.
KL_LIMITS = {"f32": 1e-6, "f16": 1e-4, "bf16": 5e-3}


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

    @classmethod
    def beside(cls, current: Strategy, other: str | Strategy, batch: int) -> "Contender":
        return cls(attach_beside(current, other, batch), batch)

    def start_from(self, source: Strategy, held: Sequence | None, workload: Workload) -> None:
        """Copies what `held` has of the workload's context, which saves computing it."""
        if held and snapshot.can_move(held, source, self.strategy) and (length := reusable(held, workload.context[0])):
            snapshot.restore(self.strategy, self.sequences[0], snapshot.take(source, held, length))

    def run(self, workload: Workload, logits: list[Tensor] | None = None) -> tuple[float, float]:
        """Seconds of prefill and of decoding. Fills `logits` with [batch, 1, vocab] for each pass."""
        strategy = self.strategy
        sequences = self.sequences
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
    agreements = {}
    times: dict[Contender, list[tuple[float, float]]] = {contender: [] for contender in contenders}
    for contender in contenders:
        starting(f"checking {contender.strategy}")  # and warming it up
        logits: list[Tensor] = []
        contender.run(workload, logits)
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
        p = want.double().log_softmax(-1)
        q = got.double().log_softmax(-1)
        divergences.append((p.exp() * (p - q)).sum(-1).mean())
    top1 = (expected.argmax(-1) == actual.argmax(-1)).double().mean()
    return float((expected - actual).abs().max()), float(torch.stack(divergences).mean().clamp(min=0)), float(top1)


def kl_limit(strategy: Strategy) -> float | None:
    """Set by the coarser of the cache's and the back end's types."""
    types = (strategy.kv_dtype, strategy.model.backend.precision)
    if strategy.approximate or strategy.model.quantize != "none" or strategy.cache.shape.is_quantized:
        return None
    return max(KL_LIMITS[each] for each in types)


def _result(
    strategy: Strategy, workload: Workload, times: list[tuple[float, float]], agreement: tuple[float, float, float]
) -> Result:
    prefills, decodes = zip(*times)
    prefill = statistics.median(prefills)
    decode = statistics.median(decodes)
    usage = strategy.usage()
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
