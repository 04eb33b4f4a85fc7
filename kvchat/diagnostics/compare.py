"""The same tokens through several strategies: speed, memory, and agreement with recomputation."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvchat.cache.sizing import choose_context
from kvchat.cache.strategy import Strategy
from kvchat.models.llama import Model

from .agreement import Judge, mean
from .contender import Contender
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
    # These three are None if the text is too long to recompute.
    max_logit_diff: float | None
    kl: float | None
    top1_agreement: float | None
    depth: int
    prefill_spread: float  # (slowest - fastest) / median
    decode_spread: float
    kl_limit: float | None  # None for an approximate run
    model: str
    quantize: str
    kv_dtype: str
    perplexity: float | None
    kl_from_exact: float | None
    recall: float | None

    @property
    def agrees(self) -> bool:
        return self.kl_limit is None or self.kl is None or self.kl <= self.kl_limit


@dataclass(frozen=True)
class Comparison:
    model_name: str
    contenders: list[Contender]
    repeats: int
    exact_model: Model | None = None  # for a scored text, if the contenders' weights are quantised

    def rounds(self, workload: Workload) -> int:
        """How often run() reports progress."""
        return 1 + len(self.contenders) * (1 + self.repeats + (workload.quiz is not None))

    def run(self, workload: Workload, starting: Callable[[str], object] = lambda _: None) -> list[Result]:
        strategy = self.contenders[0].strategy
        starting("recomputing without a cache")
        recomputed = _recomputed(strategy.model, workload, strategy.seat_tokens)
        exact = _recomputed(self.exact_model, workload, strategy.seat_tokens) if self.exact_model else recomputed
        truth = workload.steps[0] if workload.is_scored else []

        recalls = {}
        judges = {}
        for contender in self.contenders:
            if workload.quiz:
                starting(f"questioning {contender.strategy}")
                recalls[contender] = contender.recall(workload.quiz)
            starting(f"checking {contender.strategy}")  # and warming it up
            judges[contender] = Judge(recomputed, exact, truth)
            contender.run(workload, judges[contender].see)

        times: dict[Contender, list[tuple[float, float]]] = {contender: [] for contender in self.contenders}
        for repeat in range(self.repeats):
            for contender in reversed(self.contenders) if repeat % 2 else self.contenders:
                starting(f"timing {contender.strategy}")
                times[contender].append(contender.run(workload))
        return [self._result(each, workload, times[each], judges[each], recalls.get(each)) for each in self.contenders]

    def _result(
        self,
        contender: Contender,
        workload: Workload,
        times: list[tuple[float, float]],
        judge: Judge,
        recall: float | None,
    ) -> Result:
        strategy = contender.strategy
        prefills, decodes = zip(*times)
        prefill = statistics.median(prefills)
        decode = statistics.median(decodes)
        usage = strategy.usage()
        return Result(
            strategy=str(strategy),
            backend=strategy.model.backend.name,
            prefill_tok_s=sum(map(len, workload.prompts)) / prefill,
            decode_tok_s=sum(map(len, workload.steps)) / decode,
            ttft_s=prefill,
            kv_reserved_bytes=usage.reserved,
            kv_used_bytes=usage.used,
            kv_read_bytes_per_token=usage.read // len(workload.steps),
            max_logit_diff=judge.max_logit_diff,
            kl=mean(judge.kls),
            top1_agreement=mean(judge.top1_shares),
            depth=workload.depth,
            prefill_spread=(max(prefills) - min(prefills)) / prefill,
            decode_spread=(max(decodes) - min(decodes)) / decode,
            kl_limit=kl_limit(strategy, contender.is_exact),
            model=self.model_name,
            quantize=strategy.model.quantize,
            kv_dtype=strategy.kv_dtype,
            perplexity=judge.perplexity,
            kl_from_exact=mean(judge.kls_from_exact),
            recall=recall,
        )


def _recomputed(model: Model, workload: Workload, context: int) -> Tensor | None:
    """None for a text that is longer than a whole cache would be, since its mask grows with the square."""
    if workload.length > max(context, choose_context(model.config, None)):
        return None
    rows = []
    for before, prompt, steps in zip(workload.context, workload.prompts, workload.steps):
        rows.append(recompute(model, before + prompt + steps, outputs=len(steps) + 1).cpu())
    return torch.stack(rows)


def kl_limit(strategy: Strategy, is_exact: bool) -> float | None:
    """Set by the coarser of the cache's and the back end's types."""
    types = (strategy.kv_dtype, strategy.model.backend.precision)
    is_quantized = strategy.model.quantize != "none" or strategy.cache_group.is_quantized
    if is_quantized or not is_exact:
        return None
    return max(KL_LIMITS[each] for each in types)
