"""The same tokens through several strategies: speed, memory, and agreement with recomputation."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvchat.cache.sizing import choose_context
from kvchat.cache.strategy import Strategy
from kvchat.models.llama import Model

from .agreement import Judge, largest
from .contender import Contender
from .findings import Findings
from .recompute import recompute
from .workloads import Workload

# The mean KL, in nats, above which rounding to this type cannot explain a difference.
KL_LIMITS = {"f32": 1e-6, "f16": 1e-4, "bf16": 5e-3}

Progress = Callable[[str], object]  # is told what starts
Times = list[tuple[float, float]]  # seconds of prefill and of decoding, for each run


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
    answer_loss: float | None  # nats
    forgotten_tokens: int
    standard_errors: dict[str, float | None]  # over the windows, by the name of the figure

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
        in_a_window = 1 + len(self.contenders) * (1 + (workload.quiz is not None))
        return len(workload.windows) * in_a_window + len(self.contenders) * self.repeats

    def run(self, workload: Workload, starting: Progress = lambda _: None) -> list[Result]:
        """Each contender reads each window once: the timed runs and the questions start from the context it holds."""
        findings = {contender: Findings() for contender in self.contenders}
        for window in workload.windows:
            self._check(window, findings, starting)
            if window is workload:
                times = self._time(window, starting)
            if window.quiz:
                for contender in self.contenders:
                    starting(f"questioning {contender.strategy}")
                    findings[contender].add_answers(*contender.recall(window.quiz))
        return [self._result(each.strategy, workload, times[each], findings[each]) for each in self.contenders]

    def _check(self, window: Workload, findings: dict[Contender, Findings], starting: Progress) -> None:
        """This also warms the contenders up."""
        strategy = self.contenders[0].strategy
        starting("recomputing without a cache")
        recomputed = _recomputed(strategy.model, window, strategy.seat_tokens)
        exact = _recomputed(self.exact_model, window, strategy.seat_tokens) if self.exact_model else recomputed
        for contender in self.contenders:
            starting(f"checking {contender.strategy}")
            judge = Judge(recomputed, exact, truth=window.steps[0] if window.is_scored else [])
            contender.run(window, judge.see)
            findings[contender].add_run(contender, judge)

    def _time(self, workload: Workload, starting: Progress) -> dict[Contender, Times]:
        times: dict[Contender, Times] = {contender: [] for contender in self.contenders}
        for repeat in range(self.repeats):
            for contender in reversed(self.contenders) if repeat % 2 else self.contenders:
                starting(f"timing {contender.strategy}")
                times[contender].append(contender.run(workload))
        return times

    def _result(self, strategy: Strategy, workload: Workload, times: Times, findings: Findings) -> Result:
        prefills, decodes = zip(*times)
        prefill = statistics.median(prefills)
        decode = statistics.median(decodes)
        usage = findings.usage
        estimates = findings.estimates()
        return Result(
            strategy=str(strategy),
            backend=strategy.model.backend.name,
            prefill_tok_s=sum(map(len, workload.prompts)) / prefill,
            decode_tok_s=sum(map(len, workload.steps)) / decode,
            ttft_s=prefill,
            kv_reserved_bytes=usage.reserved,
            kv_used_bytes=usage.used,
            kv_read_bytes_per_token=usage.read // len(workload.steps),
            max_logit_diff=largest(findings.logit_diffs),
            depth=workload.depth,
            prefill_spread=(max(prefills) - min(prefills)) / prefill,
            decode_spread=(max(decodes) - min(decodes)) / decode,
            kl_limit=kl_limit(strategy, findings.is_exact),
            model=self.model_name,
            quantize=strategy.model.quantize,
            kv_dtype=strategy.kv_dtype,
            forgotten_tokens=round(statistics.fmean(findings.forgotten)),
            standard_errors={name: each.error for name, each in estimates.items()},
            **{name: each.value for name, each in estimates.items()},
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
    swaps_experts = strategy.model.config.has_experts and set(types) != {"f32"}
    if is_quantized or swaps_experts or not is_exact:
        return None
    return max(KL_LIMITS[each] for each in types)
