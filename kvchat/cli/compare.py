"""`kvchat compare`"""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from kvchat import ModelError, UsageError
from kvchat.core.errors import require_at_least

from .flags import FileFlag, JsonFlag, ModelFlags, PromptArgument, RawFlag, SystemFlag, option, strategy_names
from .inputs import as_text, read_prompt
from .output import can_redraw, console, notice, write_line

if TYPE_CHECKING:
    from kvchat import Engine
    from kvchat.diagnostics.compare import Contender, Result
    from kvchat.diagnostics.workloads import Workload


@dataclass(frozen=True)
class SyntheticFlags:
    prompt_tokens: Annotated[
        int | None, option("--prompt-tokens", "N", "Random tokens in the timed prefill. Default: 512; 16 in a sweep.")
    ] = None
    depth: Annotated[int | None, option("--depth", "N", "Tokens of context before the timed prefill.")] = None
    batch_size: Annotated[int, option("--batch-size", "N", "Sequences that run together.")] = 1
    shared_prefix: Annotated[int, option("--shared-prefix", "N", "Common tokens before each prompt's own.")] = 0
    ragged: Annotated[bool, option("--ragged", None, "Give the prompts lengths up to --prompt-tokens.")] = False
    sweep: Annotated[str | None, option("--sweep", "N,N,...", "Several depths, drawn as a chart.")] = None

    def __post_init__(self) -> None:
        for name, least in (("prompt_tokens", 1), ("depth", 0), ("batch_size", 1), ("shared_prefix", 0)):
            require_at_least(name.replace("_", "-"), getattr(self, name), least)
        if self.sweep is not None and (self.depth is not None or not all(map(str.isdecimal, self._swept))):
            raise UsageError("--sweep takes depths like 0,1024,4096, and replaces --depth.")
        if self.shared_prefix and any(self.depths):
            raise UsageError("A shared prefix starts at the first token. Drop --depth and --sweep.")
        if self.ragged and self.batch_size == 1:
            raise UsageError("--ragged needs several sequences. Add --batch-size.")

    @property
    def _swept(self) -> list[str]:
        return (self.sweep or "").replace(" ", "").split(",")

    @property
    def depths(self) -> list[int]:
        return sorted(set(map(int, self._swept))) if self.sweep else [self.depth or 0]

    def workloads(self, engine: "Engine", steps: int) -> list["Workload"]:
        from kvchat.diagnostics.workloads import require_fits, synthetic

        vocab = engine.strategy.model.config.vocab_size
        own = self.prompt_tokens or (16 if self.sweep else 512)
        require_fits(self.depths[-1] + self.shared_prefix + own + steps, engine.strategy.context)
        return [
            synthetic(vocab, own, steps, depth, self.batch_size, self.shared_prefix, self.ragged)
            for depth in self.depths
        ]


def compare(
    model: ModelFlags,
    synthetic: SyntheticFlags,
    prompt: PromptArgument = None,
    file: FileFlag = None,
    raw: RawFlag = False,
    system: SystemFlag = None,
    strategy: Annotated[
        list[str] | None,
        option("-s --strategy", "NAME[:KEY=VALUE,...]", "Repeatable. Default: all.", autocompletion=strategy_names),
    ] = None,
    max_tokens: Annotated[int, option("-n --max-tokens", "N", "Timed decode steps.")] = 64,
    repeats: Annotated[int, option("--repeats", "N", "Timed runs, after one warm-up.")] = 3,
    show_cache: Annotated[bool, option("--show-cache", None, "Draw what each strategy holds and reads.")] = False,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, option("--csv", None, "Print CSV.")] = False,
) -> None:
    """Compare strategies on speed, memory and agreement.

    Without a prompt, the tokens are random. The exit status is 1 if an exact strategy disagrees with recomputation.

    \b
      kvchat compare "Why is the sky blue?" --show-cache
      kvchat compare -s paged -s paged:page_size=256 --depth 2048
      kvchat compare --batch-size 8 --shared-prefix 500 --prompt-tokens 40 --ragged
      kvchat compare --sweep 0,1024,2048,4096
    """
    require_at_least("max-tokens", max_tokens, 1)
    require_at_least("repeats", repeats, 1)
    if as_json and as_csv:
        raise UsageError("--json and --csv both use stdout. Choose one.")
    if model.max_batch is not None and 0 < model.max_batch < synthetic.batch_size:
        raise UsageError("--batch-size exceeds --max-batch. Drop --max-batch.")
    load = model.loader(strategy[0] if strategy else "paged", sequences=1)
    shaped = synthetic != SyntheticFlags()
    given = prompt is not None or file
    if given and shaped:
        raise UsageError("The flags that shape a synthetic workload do not apply to a prompt. Drop one or the other.")
    text = "" if shaped else read_prompt(prompt, file)
    uses_template = system is not None or model.chat_template or model.template_var
    if not text.strip() and (given or raw or uses_template):
        raise UsageError("The prompt is empty. Give some text, or neither --raw, --system nor template flags.")
    if raw:
        model.require_no_template(system)

    from kvchat.cache.registry import parse_strategy
    from kvchat.diagnostics.compare import Contender
    from kvchat.diagnostics.workloads import continued

    from . import tables

    chosen = [parse_strategy(each) for each in strategy or working_strategies()]
    engine = load()
    contenders = [Contender.beside(engine.strategy, each, synthetic.batch_size) for each in chosen]
    if text:
        ids = engine.encode(text, system=system and as_text(system, "--system"), raw=raw)
        workloads = [continued(engine.strategy, ids, max_tokens)]
    else:
        workloads = synthetic.workloads(engine, max_tokens)
    results = run_with_progress(contenders, workloads, repeats)

    subject = tables.Subject.of(model.model, engine.strategy)
    if as_json:
        tables.write_results_json(results, subject)
    elif as_csv:
        tables.write_results_csv(results, subject)
    else:
        write_line(tables.report(results, workloads, subject))
    if show_cache:
        tables.write_pictures([each.strategy for each in contenders], to_stderr=as_json or as_csv)
    wrong = [each for each in results if not each.agrees]
    for result in wrong:
        notice(f"Error: {result.strategy} disagrees with recomputation: KL {result.kl:.2g} > {result.kl_limit:g}.")
    if wrong:
        raise typer.Exit(1)


def working_strategies() -> list[str]:
    from kvchat.cache.registry import parse_strategy

    names = []
    for name in strategy_names():
        try:
            parse_strategy(name)
            names.append(name)
        except (ModelError, UsageError) as error:
            notice(str(error))
    return names


def run_with_progress(contenders: list["Contender"], workloads: list["Workload"], repeats: int) -> list["Result"]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    from kvchat.diagnostics.compare import compare, rounds

    columns = BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # Redrawn only between runs: a thread that animates it would disturb the timings.
    progress = Progress(
        *columns, console=console(stderr=True), auto_refresh=False, transient=True, disable=not can_redraw(sys.stderr)
    )
    task = progress.add_task("", total=sum(rounds(len(contenders), each, repeats) for each in workloads))

    def starting(what: str) -> None:
        progress.update(task, description=what, refresh=True)
        progress.advance(task)

    with progress:
        return [result for each in workloads for result in compare(contenders, each, repeats, starting)]
