"""`kvchat compare`"""

import sys
from dataclasses import replace
from itertools import cycle
from typing import TYPE_CHECKING, Annotated

import typer

from kvchat import ModelError, UsageError, internals
from kvchat.core.errors import require_at_least
from kvchat.internals import KV_DTYPES

from .flags import FileFlag, ModelFlags, PromptArgument, RawFlag, SystemFlag, choice, option, strategy_names
from .inputs import as_text, read_filled_file
from .output import can_redraw, console, explained, notice, write_line
from .prompts import read_prompt
from .unread_stdin import unread_stdin_reported
from .workload_flags import WorkloadFlags

if TYPE_CHECKING:
    from kvchat.diagnostics.compare import Comparison, Result
    from kvchat.diagnostics.workloads import Workload
    from kvchat.plugin import Strategy


def compare(
    model: ModelFlags,
    workload: WorkloadFlags,
    prompt: PromptArgument = None,
    file: FileFlag = None,
    raw: RawFlag = False,
    system: SystemFlag = None,
    strategy: Annotated[
        list[str] | None,
        option(
            "-s --strategy",
            "NAME[:KEY=VALUE,...]",
            "Repeatable; KEY=A|B|C sweeps an option. Default: all that keep every token.",
            autocompletion=strategy_names,
        ),
    ] = None,
    kv_dtype: Annotated[
        list[str] | None,
        choice("--kv-dtype", KV_DTYPES, "Repeatable: each strategy runs with each.", envvar="KVCHAT_KV_DTYPE"),
    ] = None,
    max_tokens: Annotated[int, option("-n --max-tokens", "N", "Timed decode steps.")] = 64,
    repeats: Annotated[int | None, option("--repeats", "N", "Timed runs. Default: 3; 1 of a text.")] = None,
    show_cache: Annotated[bool, option("--show-cache", None, "Draw what each strategy holds and reads.")] = False,
    as_json: Annotated[bool, option("--json", None, "Print one JSON object, with a list of results.")] = False,
    as_csv: Annotated[bool, option("--csv", None, "Print CSV.")] = False,
) -> None:
    """Compare strategies on speed, memory and agreement.

    Without a prompt or text, the tokens are random.
    The exit status is 1 if an exact strategy disagrees with recomputation.

    \b
      kvchat compare "Why is the sky blue?" --show-cache
      kvchat compare -s paged -s paged:page_size=256 --depth 2048
      kvchat compare --batch-size 8 --shared-prefix 500 --prompt-tokens 40 --ragged
      kvchat compare --sweep 0,1024,2048,4096
      kvchat compare --text book.txt -n 256 -s keydiff:budget=512 --kv-dtype f16 --kv-dtype q4
      kvchat compare --recall --depth 2048 -s streaming:budget=1024 -s keydiff:budget=1024
      kvchat compare --recall --facts 32 --windows 4 -s paged -s 'keydiff:budget=256|512|768'
    """
    require_at_least("max-tokens", max_tokens, 1)
    require_at_least("repeats", repeats, 1)
    if as_json and as_csv:
        raise UsageError("--json and --csv both use stdout. Choose one.")
    if model.max_batch is not None and 0 < model.max_batch < workload.batch_size:
        raise UsageError("--batch-size exceeds --max-batch. Drop --max-batch.")
    needs_exact_model = workload.text is not None and model.quantize != "none"
    if needs_exact_model and model.parallel:
        raise UsageError("--text loads the exact weights beside quantised ones, which a split cannot. Drop -q.")
    if strategy and prompt and prompt.partition(":")[0] in strategy_names():
        notice(f"{prompt!r} is taken as the prompt. To compare that strategy too, give it a -s of its own.")
    shaped = workload != WorkloadFlags()
    given = prompt is not None or file
    if given and shaped:
        raise UsageError("The flags that shape a workload do not apply to a prompt. Drop one or the other.")
    question = "" if shaped else read_prompt(prompt, file or [], raw)
    uses_template = system is not None or model.chat_template or model.template_var
    if not question.strip() and (given or raw or uses_template):
        raise UsageError("The prompt is empty. Give some text, or neither --raw, --system nor template flags.")
    if raw:
        model.require_no_template(system)
    text = read_filled_file(workload.text) if workload.text else ""

    points = [point for spec in strategy or [] for point in internals.swept(spec)]
    chosen = [internals.parse_strategy(spec) for spec, _ in points] or exact_strategies()
    kv_dtypes = kv_dtype or [model.kv_dtype]
    caches = [(each, dtype) for each in chosen for dtype in kv_dtypes]
    load = model.loader(chosen[0] if strategy else "paged", sequences=1, beside=tuple(caches))

    from kvchat.diagnostics.compare import Comparison
    from kvchat.diagnostics.contender import Contender
    from kvchat.diagnostics.workloads import continued

    from . import tables

    engine = load()
    contenders = [Contender.beside(engine.strategy, each, workload.batch_size, dtype) for each, dtype in caches]
    room = min(each.strategy.max_text_tokens for each in contenders)
    if question:
        ids = engine.encode(question, system=system and as_text(system, "--system"), raw=raw)
        workloads = [continued(engine.strategy, ids, max_tokens, room)]
    else:
        workloads = workload.workloads(engine, text, max_tokens, room)
    comparison = Comparison(model.model, contenders, repeats or (1 if workload.reads_a_text else 3))
    if needs_exact_model and engine.strategy.model.quantize != "gguf":
        exact = replace(model, quantize="none", max_batch=1).loader("paged")()
        comparison = replace(comparison, exact_model=exact.strategy.model)
    with unread_stdin_reported([workload.text] if workload.text else file or []):
        results = run_with_progress(comparison, workloads)
    columns = [point for point in points for _ in kv_dtypes]
    for index, (spec, curve) in zip(range(len(results)), cycle(columns)):
        if curve:  # a strategy's own name leaves out a value that is its default
            results[index] = replace(results[index], strategy=spec)

    if as_json:
        tables.write_results_json(results)
    elif as_csv:
        tables.write_results_csv(results)
    else:
        write_line(tables.report(results, workloads, curves=[curve for _, curve in columns]))
    if show_cache:
        tables.write_pictures([each.strategy for each in contenders], to_stderr=as_json or as_csv)
    wrong = [each for each in results if not each.agrees]
    for result in wrong:
        notice(f"Error: {result.strategy} disagrees with recomputation: KL {result.kl:.2g} > {result.kl_limit:g}.")
    if wrong:
        raise typer.Exit(1)


def exact_strategies() -> list["Strategy"]:
    """The installed ones that work and keep every token."""

    working = []
    for name in strategy_names():
        try:
            working.append(internals.parse_strategy(name))
        except (ModelError, UsageError) as error:
            notice(explained(error))
    return [each for each in working if not each.evicts]


def run_with_progress(comparison: "Comparison", workloads: list["Workload"]) -> list["Result"]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # Redrawn only between runs: a thread that animates it would disturb the timings.
    progress = Progress(
        *columns, console=console(stderr=True), auto_refresh=False, transient=True, disable=not can_redraw(sys.stderr)
    )
    task = progress.add_task("", total=sum(map(comparison.rounds, workloads)))

    def starting(what: str) -> None:
        progress.update(task, description=what, refresh=True)
        progress.advance(task)

    with progress:
        return [result for each in workloads for result in comparison.run(each, starting)]
