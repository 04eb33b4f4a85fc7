"""`kvchat complete`"""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from kvchat import ModelError, Options, UsageError
from kvchat.core.errors import require_at_least
from kvchat.internals import OutputSpec, overridden

from .chat.display import Display
from .flags import (
    DraftFlag,
    FileFlag,
    InputFirstFlag,
    JsonFlag,
    ModelFlags,
    PromptArgument,
    RawFlag,
    StrategyFlag,
    SystemFlag,
    option,
)
from .inputs import Instruction, as_text, name_of, read_prompt
from .output import explained, notice, report_limit, write, write_completion, write_json
from .reply_flags import ReplyFlags
from .saved_caches import PromptCache
from .unread_stdin import unread_stdin_reported

if TYPE_CHECKING:
    from kvchat import Completion, Engine

    from .batch import BatchFile
    from .batch_table import BatchTable

BAD_INPUT = 2
CUT_SHORT = 3  # what was printed need not obey its constraint


def complete(
    model: ModelFlags,
    reply: ReplyFlags,
    prompt: PromptArgument = None,
    file: FileFlag = None,
    input_first: InputFirstFlag = False,
    raw: RawFlag = False,
    system: SystemFlag = None,
    batch: Annotated[
        Path | None, option("--batch", "FILE", "A prompt a line, JSON Lines, or a .csv or .tsv table; - is stdin.")
    ] = None,
    samples: Annotated[int, option("--samples", "N", "Replies to each prompt, from one prefill.")] = 1,
    prompt_cache: Annotated[
        Path | None, option("--prompt-cache", "FILE", "Keep the prompt's KV cache here, for prompts that begin alike.")
    ] = None,
    as_json: JsonFlag = False,
    strategy: StrategyFlag = "paged",
    draft: DraftFlag = "auto",
) -> int:
    """Print one reply, or one for each line of a batch.

    The exit status is 3 if a constrained answer or a required call is cut short.

    \b
      kvchat complete "Why is the sky blue?"
      git diff | kvchat complete "Describe this change."
      kvchat complete --raw -n 20 "Once upon a time"
      kvchat complete "Pick a colour." --choice red --choice blue
      kvchat complete "Describe Oslo in JSON." --schema city.json
      kvchat complete --batch prompts.jsonl > replies.jsonl
      kvchat complete "Translate this into French." --batch sentences.txt
      kvchat complete "Is {city} in {country}?" --batch places.csv
      kvchat complete "How do I reset it?" -f manual.txt --input-first --prompt-cache manual.kv
    """
    options = reply.options(as_json, is_batch=bool(batch))
    system = system and as_text(system, "--system")
    require_at_least("samples", samples, 1)
    sequences = 1 if samples == 1 and not batch else None
    load = model.loader(strategy, sequences, draft=draft, maps_panels=not batch, expects_raw=raw)
    if prompt_cache and (batch or samples > 1):
        raise UsageError("--prompt-cache serves one reply at a time. Drop it, or --batch and --samples.")
    if raw:
        model.require_no_template(system)
    files = file or []
    if batch in files:
        raise UsageError(f"{name_of(batch)} is both --file and --batch. Drop one of them.")
    with unread_stdin_reported([*files, batch] if batch else files):
        if batch:
            prompts = _batch_prompts(batch, Instruction.read(prompt, files, input_first))
            return _run_batch(load(), prompts, options, system, raw, samples)
        text = read_prompt(prompt, files, input_first)
        if not (text if raw else text.strip()):
            raise UsageError("The prompt is empty. Give it as an argument, with --file, or on stdin.")
        cache = PromptCache(prompt_cache) if prompt_cache else None
        engine = load()
        context = engine.strategy.max_text_tokens
        display = Display(as_json, markdown=False, hide_reasoning=reply.hide_reasoning)
        if samples == 1:
            stream = engine.stream(text, options, system=system, raw=raw)
            with cache.used_for(engine, stream) if cache else nullcontext():
                with stream:
                    display.show(stream)
                display.end(stream.completion)
                report_limit(stream.completion, context)
            is_cut_off = stream.completion.finish_reason == "length"
        else:
            results = engine.complete_many([text], options, system=system, raw=raw, samples=samples)
            is_cut_off = _print_samples(results, samples, display, context)
    return CUT_SHORT if is_cut_off and OutputSpec(options).is_exact else 0


def _batch_prompts(path: Path, instruction: Instruction) -> "BatchFile | BatchTable":
    from .batch import BatchFile
    from .batch_table import BatchTable, is_table

    return BatchTable(path, instruction) if is_table(path) else BatchFile(path, instruction)


def _print_samples(results: Iterator["Completion | UsageError"], samples: int, display: Display, context: int) -> bool:
    """Returns whether any was cut off."""
    is_any_cut_off = False
    for number, result in enumerate(results):
        if isinstance(result, UsageError):
            raise result.__cause__ if isinstance(result.__cause__, ModelError) else result
        if not display.as_json:
            notice(f"--- sample {number + 1} of {samples}")
            write(result.answer if display.hide_reasoning else result.text)
        display.end(result, sample=number)
        report_limit(result, context)
        is_any_cut_off |= result.finish_reason == "length"
    return is_any_cut_off


def _run_batch(
    engine: "Engine", prompts: "BatchFile | BatchTable", options: Options, system: str | None, raw: bool, samples: int
) -> int:
    """Returns the exit status."""
    failed = 0
    cut_off = 0
    cut_short = 0
    sample = 0
    for result in engine.complete_many(prompts, options, system=system, raw=raw, samples=samples, ready=prompts.ready):
        origin = prompts.origins[0]
        label = origin.label
        if isinstance(result, UsageError):
            failed += 1
            sample = 0
            message = explained(result, not_flags=origin.own_options)
            notice(f"Error in line {label['line']}: {message}" if label else f"Error: {message}")
            write_json(label | {"error": message})
        else:
            if result.finish_reason == "length":
                cut_off += 1
                cut_short += OutputSpec(overridden(options, origin.own_options)).is_exact
            write_completion(result, **label, **({"sample": sample} if samples > 1 else {}))
            sample = (sample + 1) % samples
        if sample == 0:
            prompts.origins.popleft()
    if cut_off:
        notice(f"{cut_off} of the replies reached --max-tokens or the end of the context.")
    if failed:
        return BAD_INPUT
    return CUT_SHORT if cut_short else 0
