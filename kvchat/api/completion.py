"""A finished reply. Its fields are those of `--json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    load_s: float
    prefill_s: float
    decode_s: float


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str  # "stop", "length", or "interrupted" if its stream was closed early
    prompt_ids: list[int]
    token_ids: list[int]  # a final EOS included
    logprobs: list[float]  # the model's own, before sampling settings
    cached_tokens: int  # how many of prompt_ids were not computed again
    strategy: str
    backend: str
    timings: Timings
    forgotten_tokens: int = 0  # how many of the prompt's and the reply's the strategy had evicted at the end
