"""`kvchat complete`"""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvchat import ModelError, Options, UsageError
from kvchat.core.errors import require_at_least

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
from .inputs import as_text, name_of, read_prompt
from .output import explained, notice, report_calls, report_limit, write, write_completion, write_json, write_line
from .reply_flags import ReplyFlags, shown_text
from .saved_caches import PromptCache

if TYPE_CHECKING:
    from kvchat import Engine, Stream

    from .batch import BatchFile


def complete(
    model: ModelFlags,
    reply: ReplyFlags,
    prompt: PromptArgument = None,
    file: FileFlag = None,
    input_first: InputFirstFlag = False,
    raw: RawFlag = False,
    system: SystemFlag = None,
    batch: Annotated[
        Path | None, option("--batch", "FILE", "JSON Lines with prompt or messages, or a prompt a line; - is stdin.")
    ] = None,
    samples: Annotated[int, option("--samples", "N", "Replies to each prompt, from one prefill.")] = 1,
    prompt_cache: Annotated[
        Path | None, option("--prompt-cache", "FILE", "Keep the prompt's KV cache here, for prompts that begin alike.")
    ] = None,
    as_json: JsonFlag = False,
    strategy: StrategyFlag = "paged",
    draft: DraftFlag = "none",
) -> None:
    """Print one reply, or one for each line of a batch.

    \b
      kvchat complete "Why is the sky blue?"
      git diff | kvchat complete "Describe this change."
      kvchat complete --raw -n 20 "Once upon a time"
      kvchat complete "Pick a colour." --choice red --choice blue
      kvchat complete "Describe Oslo in JSON." --schema city.json
      kvchat complete --batch prompts.jsonl > replies.jsonl
      kvchat complete "Translate this into French." --batch sentences.txt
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
    if batch:
        from .batch import BatchFile

        if batch in (file or []):
            raise UsageError(f"{name_of(batch)} is both --file and --batch. Drop one of them.")
        instruction = read_prompt(prompt, file, piped=False)
        if not instruction.strip() and (prompt is not None or input_first):
            raise UsageError("The instruction for the batch is empty. Give it as the argument or with --file.")
        prompts = BatchFile(batch, instruction, input_first)
        return _run_batch(load(), prompts, options, system, raw, samples)

    text = read_prompt(prompt, file, input_first)
    if not (text if raw else text.strip()):
        raise UsageError("The prompt is empty. Give it as an argument, with --file, or on stdin.")
    cache = PromptCache(prompt_cache) if prompt_cache else None
    engine = load()
    if samples == 1:
        stream = engine.stream(text, options, system=system, raw=raw)
        with cache.used_for(engine, stream) if cache else nullcontext():
            return _print_reply(stream, as_json, reply.hide_reasoning, engine.strategy.max_text_tokens)
    for number, result in enumerate(engine.complete_many([text], options, system=system, raw=raw, samples=samples)):
        if isinstance(result, UsageError):
            raise result.__cause__ if isinstance(result.__cause__, ModelError) else result
        if as_json:
            write_completion(result, sample=number)
        else:
            notice(f"--- sample {number + 1} of {samples}")
            write_line(result.answer if reply.hide_reasoning else result.text)
            if reply.hide_reasoning:
                report_calls(result)
        report_limit(result, engine.strategy.max_text_tokens)
    return None


def _print_reply(stream: "Stream", as_json: bool, hide_reasoning: bool, context: int) -> None:
    with stream:
        for text in shown_text(stream, hide_reasoning):
            if not as_json:
                write(text)
    if as_json:
        write_completion(stream.completion)
    else:
        write_line()
        if hide_reasoning:
            report_calls(stream.completion)
    report_limit(stream.completion, context)


def _run_batch(
    engine: "Engine", prompts: "BatchFile", options: Options, system: str | None, raw: bool, samples: int
) -> None:
    failed = 0
    cut_off = 0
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
            cut_off += result.finish_reason == "length"
            write_completion(result, **label, **({"sample": sample} if samples > 1 else {}))
            sample = (sample + 1) % samples
        if sample == 0:
            prompts.origins.popleft()
    if cut_off:
        notice(f"{cut_off} of the replies reached --max-tokens or the end of the context.")
    if failed:
        raise typer.Exit(2)
