"""The flags that shape a reply, and what of it is printed."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from kvchat import Options, UsageError

from .flags import option
from .inputs import as_text
from .json_inputs import read_json, read_schema
from .output import notice
from .progress import with_prefill_progress

if TYPE_CHECKING:
    from kvchat import Stream


@dataclass(frozen=True)
class ReplyFlags:
    max_tokens: Annotated[
        int | None, option("-n --max-tokens", "N", "The longest reply. Default: no limit, or 256 with --raw.")
    ] = None
    stop: Annotated[list[str] | None, option("--stop", "TEXT", "End the reply before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, option("--ignore-eos", None, "Go on where the model would end.")] = False
    temperature: Annotated[
        float | None,
        option("--temperature --temp", "X", "Higher is more varied, 0 is greedy. Default: the checkpoint's, or 0.6."),
    ] = None
    top_k: Annotated[int | None, option("--top-k", "N", "Draw from the N likeliest tokens. 0 is off.")] = None
    top_p: Annotated[float | None, option("--top-p", "X", "Draw from the likeliest that add up to X. 1 is off.")] = None
    min_p: Annotated[
        float | None,
        option("--min-p", "X", "Skip tokens under X times the likeliest. Default: the checkpoint's, or 0.05."),
    ] = None
    repetition_penalty: Annotated[
        float | None, option("--repetition-penalty", "X", "Lowers tokens that the text has already. 1 is off.")
    ] = None
    seed: Annotated[int | None, option("--seed", "N", "Makes sampling repeatable.")] = None
    frequency_penalty: Annotated[
        float | None, option("--frequency-penalty", "X", "Lowers a token's logit for each time that the reply has it.")
    ] = None
    presence_penalty: Annotated[
        float | None, option("--presence-penalty", "X", "Lowers a token's logit once the reply has it.")
    ] = None
    schema: Annotated[str | None, option("--schema", "FILE|JSON", "The answer is JSON that obeys this schema.")] = None
    regex: Annotated[str | None, option("--regex", "PATTERN", "The whole answer matches this.")] = None
    choice: Annotated[list[str] | None, option("--choice", "TEXT", "The answer is one of these. Repeatable.")] = None
    tools: Annotated[
        str | None, option("--tools", "FILE", "A JSON list in OpenAI's form. Calls are reported, and never run.")
    ] = None
    tool_choice: Annotated[
        str | None, option("--tool-choice", "auto|none|required|NAME", "Whether a tool must be called, or which.")
    ] = None
    parallel_tool_calls: Annotated[
        bool, option("--parallel-tool-calls/--one-tool-call", None, "Whether a reply may have several calls.")
    ] = True
    top_logprobs: Annotated[
        int | None, option("--top-logprobs", "K", "With --json: the K likeliest tokens at each place.")
    ] = None
    prompt_logprobs: Annotated[bool, option("--prompt-logprobs", None, "With --json: score the prompt too.")] = False
    hide_reasoning: Annotated[bool, option("--hide-reasoning", None, "Print the answer alone.")] = False

    def options(self, as_json: bool, is_batch: bool = False) -> Options:
        """Refuses what it can before a model is loaded."""
        from kvchat.generation.constraints.validate import require_enforceable

        prints_json = as_json or is_batch
        if not prints_json and (self.top_logprobs is not None or self.prompt_logprobs):
            raise UsageError("Log-probabilities are printed only as JSON. Add --json.")
        if prints_json and self.hide_reasoning:
            notice("--hide-reasoning does not change JSON, whose `answer` has no reasoning.")
        if any(stop.startswith("\\n") for stop in self.stop or ()):
            notice("--stop takes \\n as a backslash and an n. For a line break, write $'\\n' in bash.")
        given: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(Options)}
        given["stop"] = [as_text(stop, "--stop") for stop in self.stop or ()]
        given["choice"] = [as_text(text, "--choice") for text in self.choice] if self.choice else None
        if self.regex is not None:
            given["regex"] = as_text(self.regex, "--regex")
        if self.schema is not None:
            given["schema"] = read_schema(self.schema, "--schema")
        if self.tools is not None:
            given["tools"] = read_json(self.tools, "--tools")
        options = Options(**given)
        require_enforceable(options)
        if not (self.parallel_tool_calls or options.tools or is_batch):  # a batch's lines may bring their own tools
            notice("--one-tool-call changes nothing without tools. Give them with --tools.")
        return options


def shown_text(stream: "Stream", hide_reasoning: bool) -> Iterator[str]:
    if hide_reasoning:
        return with_prefill_progress(stream, (delta.answer for delta in stream.deltas()))
    return with_prefill_progress(stream, stream)
