"""`kvchat complete`"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from kvchat import ModelError, UsageError
from kvchat.core.errors import require_at_least
from kvchat.internals import OutputSpec, model_name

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
from .inputs import as_text, name_of, read_text
from .output import notice, report_limit, write
from .progress import with_prefill_progress
from .prompts import Instruction, read_prompt
from .reply_flags import ReplyFlags
from .saved_caches import PromptCache
from .unread_stdin import unread_stdin_reported

if TYPE_CHECKING:
    from kvchat import Completion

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
    output: Annotated[
        Path | None, option("--output", "FILE", "For a batch's answers: .csv, or JSON Lines. A second run goes on.")
    ] = None,
    samples: Annotated[int, option("--samples", "N", "Replies to each prompt, from one prefill.")] = 1,
    prompt_cache: Annotated[
        Path | None, option("--prompt-cache", "FILE", "Keep the prompt's KV cache here, for prompts that begin alike.")
    ] = None,
    no_save: Annotated[bool, option("--no-save", None, "Keep no KV cache of a long prompt on disk.")] = False,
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
      kvchat complete "Is {city} in {country}?" --batch places.csv --output answers.csv
      kvchat complete "How do I reset it?" -f manual.txt
      kvchat complete "Where are flags parsed?" -f 'src/**/*.py'
    """
    options = reply.options(as_json, is_batch=bool(batch))
    system = system and as_text(system, "--system")
    require_at_least("samples", samples, 1)
    sequences = 1 if samples == 1 and not batch else None
    # With --prompt-cache, that file is the one place for the cache.
    keeping = {"disk_cache": not prompt_cache, "writes_disk_cache": not no_save}
    load = model.loader(strategy, sequences, draft=draft, maps_panels=not batch, expects_raw=raw, **keeping)
    if output and not batch:
        raise UsageError("--output takes the answers of a --batch. For one reply, write > FILE.")
    if output and batch and os.path.realpath(output) == os.path.realpath(batch):
        raise UsageError("--output cannot be the --batch itself, which is never changed. Name a new file.")
    if prompt_cache and no_save:
        raise UsageError("--prompt-cache and --no-save contradict each other. Drop one.")
    if prompt_cache and (batch or samples > 1):
        raise UsageError("--prompt-cache serves one reply at a time. Drop it, or --batch and --samples.")
    if raw:
        model.require_no_template(system)
    files = file or []
    if batch in files:
        raise UsageError(f"{name_of(batch)} is both --file and --batch. Drop one of them.")
    with unread_stdin_reported([*files, batch] if batch else files):
        if batch:
            from .batch_run import BatchRun

            instruction = Instruction.read(prompt, files, raw, input_first, but=[batch, output or batch])
            if prompt is not None or input_first:
                instruction.require_text()
            run = BatchRun(_batch_rows(batch, instruction), load, options, system, raw, samples)
            if not output:
                return _status_of(run.to_stdout())
            shaping = _shaping(model) | vars(options) | {"strategy": strategy, "system": system}
            return _status_of(run.to_file(output, shaping | {"raw": raw, "samples": samples}))
        text = read_prompt(prompt, files, raw, input_first)
        if not (text if raw else text.strip()):
            raise UsageError("The prompt is empty. Give it as an argument, with --file, or on stdin.")
        cache = PromptCache(prompt_cache) if prompt_cache else None
        engine = load()
        context = engine.strategy.max_text_tokens
        display = Display(as_json, markdown=False, hide_reasoning=reply.hide_reasoning, is_raw=raw)
        if samples == 1:
            stream = engine.stream(text, options, system=system, raw=raw)
            with cache.used_for(engine, stream) if cache else nullcontext():
                with stream:
                    display.show(stream, engine)
                display.end(stream.completion)
                report_limit(stream.completion, context)
            is_cut_off = stream.completion.finish_reason == "length"
        else:
            results = engine.complete_many([text], options, system=system, raw=raw, samples=samples)
            is_cut_off = _print_samples(with_prefill_progress(engine, results), samples, display, context)
    return CUT_SHORT if is_cut_off and OutputSpec(options).is_exact else 0


def _batch_rows(path: Path, instruction: Instruction) -> "BatchFile | BatchTable":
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
            write(display.text_of(result))
        display.end(result, sample=number)
        report_limit(result, context)
        is_any_cut_off |= result.finish_reason == "length"
    return is_any_cut_off


def _shaping(model: ModelFlags) -> dict[str, object]:
    """The flags that shape the answers. The others may change when a batch is taken up."""
    return {
        "model": model_name(model.model),
        "quantize": model.quantize,
        "kv_dtype": model.kv_dtype,
        "chat_template": model.chat_template and read_text(model.chat_template),
        "template_var": model.template_var,
    }


def _status_of(outcomes: Counter[int]) -> int:
    from .output_file import Outcome

    if cut_off := outcomes[Outcome.CUT_OFF] + outcomes[Outcome.CUT_SHORT]:
        notice(f"{cut_off} of the replies reached --max-tokens or the end of the context.")
    if outcomes[Outcome.FAILED]:
        return BAD_INPUT
    return CUT_SHORT if outcomes[Outcome.CUT_SHORT] else 0
