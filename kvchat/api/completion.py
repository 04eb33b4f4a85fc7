"""A reply as users get it. A Completion's fields are those of `--json`."""

from dataclasses import dataclass, field

from kvchat.text.call_stream import CallDelta
from kvchat.text.calls import ToolCall


@dataclass(frozen=True)
class Timings:
    load_s: float
    prefill_s: float
    decode_s: float


@dataclass(frozen=True)
class TopLogprob:
    id: int
    text: str
    logprob: float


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
    # The parts of `text`:
    reasoning: str = ""
    answer: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # None unless the options ask for them. Nothing predicts a prompt's first token, so it has None too.
    top_logprobs: list[list[TopLogprob]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[list[TopLogprob] | None] | None = None
    reasoning_tokens: int = 0  # how many of token_ids
    stop_string: str | None = None  # that ended it


@dataclass(frozen=True)
class Delta:
    """What a stream has gained since it was last read. Joined, its deltas give its Completion's fields."""

    text: str
    reasoning: str
    answer: str
    tool_calls: list[ToolCall]  # only in the last
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[list[TopLogprob]] | None
    prompt_logprobs: list[float | None] | None  # only in the first
    prompt_top_logprobs: list[list[TopLogprob] | None] | None
    finish_reason: str | None  # only in the last
    call_deltas: list[CallDelta] = field(default_factory=list)  # the calls again, as they are written
