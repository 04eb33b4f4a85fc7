"""The results of a comparison, as a table, pictures, JSON or CSV."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import repeat
from typing import Any

from rich import box
from rich.table import Table

from kvchat.core.wording import counted
from kvchat.diagnostics.compare import Result
from kvchat.diagnostics.workloads import Workload
from kvchat.plugin import Strategy
from kvchat.system.machine import format_bytes

from . import charts
from .output import console, inert, json_number, notice, width, write, write_json, write_line

Row = tuple[str, Callable[[Result], str | None]]


def _rate(median: float, spread: float) -> str:
    return f"{median:.1f} ±{spread / 2:.0%}" if spread else f"{median:.1f}"


def _number(value: float | None, style: str) -> str | None:
    return None if value is None else format(value, style)


def _verdict(result: Result) -> str:
    if result.kl_limit is None:
        return "approximate"
    return "agrees" if result.agrees else "DISAGREES"


def _with_error(label: str, figure: str, style: str, error_style: str) -> list[Row]:
    """The standard error has a row of its own, so that it is not taken for a timing's range."""
    return [
        (label, lambda r: _number(getattr(r, figure), style)),
        ("  std. error", lambda r: (error := _number(r.standard_errors[figure], error_style)) and f"±{error}"),
    ]


# A row without a value is left out.
_ROWS: list[Row] = [
    ("prefill, tok/s", lambda r: _rate(r.prefill_tok_s, r.prefill_spread)),
    ("decode, tok/s", lambda r: _rate(r.decode_tok_s, r.decode_spread)),
    ("first token", lambda r: f"{r.ttft_s:.2f} s"),
    ("KV reserved", lambda r: format_bytes(r.kv_reserved_bytes)),
    ("KV used", lambda r: format_bytes(r.kv_used_bytes)),
    ("KV read a token", lambda r: format_bytes(r.kv_read_bytes_per_token)),
    ("forgotten", lambda r: counted(r.forgotten_tokens, "token") if r.forgotten_tokens else None),
    ("max logit diff", lambda r: _number(r.max_logit_diff, ".2g")),
    *_with_error("KL", "kl", ".1e", ".1e"),
    *_with_error("top-1 agreement", "top1_agreement", ".1%", ".1%"),
    *_with_error("KL from exact", "kl_from_exact", ".1e", ".1e"),
    *_with_error("perplexity", "perplexity", ".5g", ".3g"),
    *_with_error("recall", "recall", ".0%", ".1%"),
    *_with_error("answer loss", "answer_loss", ".2f", ".2f"),
    ("verdict", _verdict),
]


def _fields(result: Result) -> dict[str, Any]:
    """Without those that were not asked for."""
    fields = asdict(result)
    errors = fields.pop("standard_errors")
    if result.perplexity is None:
        del fields["perplexity"], fields["kl_from_exact"]
    if result.recall is None:
        del fields["recall"], fields["answer_loss"]
    return fields | {f"{figure}_error": errors[figure] for figure in fields if figure in errors}


def write_results_json(results: list[Result]) -> None:
    write_json({"results": [{key: json_number(value) for key, value in _fields(each).items()} for each in results]})


def write_results_csv(results: list[Result]) -> None:
    rows = list(map(_fields, results))
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write(text.getvalue())


def report(results: list[Result], workloads: list[Workload], curves: Sequence[str] = ()) -> str:
    """`curves` names the sweep, if any, that each of a workload's results belongs to."""
    first = results[0]
    count = len(results) // len(workloads)
    columns = max((width() - 17) // 20, 1)
    kv_dtypes = list(dict.fromkeys(each.kv_dtype for each in results))

    def name(result: Result, curve: str = "") -> str:
        spec = curve or result.strategy
        return f"{spec} {result.kv_dtype}" if len(kv_dtypes) > 1 else spec

    weights = "exact" if first.quantize == "none" else first.quantize
    lines = [f"{first.model}, {weights} weights, {' or '.join(kv_dtypes)} cache"]
    for index, workload in enumerate(workloads):
        own = results[index * count : (index + 1) * count]
        lines.append(textwrap.fill(f"{_describe(workload)} on the {first.backend} back end", width()))
        lines += [_table(own[start : start + columns], name) for start in range(0, count, columns)]
        labels = [
            charts.Label(name(each), curve and name(each, curve)) for each, curve in zip(own, curves or repeat(""))
        ]
        lines += charts.errors_against_bytes(own, labels)
    if len(workloads) > 1:
        lengths = [len(each.context[0]) + len(each.prompts[0]) for each in workloads]
        lines.append(charts.time_against_length([results[index::count] for index in range(count)], lengths, name))
    return "\n".join(lines + _notes(results, len(workloads[0].windows)))


def _describe(workload: Workload) -> str:
    steps = len(workload.steps[0])
    facts = f", {counted(len(workload.quiz.questions), 'fact')}" if workload.quiz else ""
    windows = f"{len(workload.windows)} windows of " if workload.later_windows else ""
    if workload.is_scored:
        return f"{windows}depth {workload.depth} (the last {len(workload.prompts[0])} timed), {steps} scored{facts},"
    lengths = sorted({len(prompt) for prompt in workload.prompts})
    prompts = f"{lengths[0]}-{lengths[-1]}" if len(lengths) > 1 else lengths[0]
    return f"{windows}{len(workload.prompts)} x (depth {workload.depth}, prefill {prompts}, decode {steps}{facts})"


def _notes(results: list[Result], windows: int) -> list[str]:
    """What each row of errors is measured against."""
    timing = "Medians ± half the range." if any(each.decode_spread for each in results) else "One timed run each."
    notes = [timing]
    if windows > 1:
        notes.append(f"Only the first window is timed. Means and their standard errors are over all {windows}.")
    weights = results[0].quantize
    if any(each.kl is not None for each in results):
        notes.append(_agreement_note(results))
    if any(each.kl_from_exact is not None for each in results):
        if weights in ("none", "gguf"):
            notes.append("KL from exact is against the checkpoint's own weights, with a whole f32 cache.")
        else:
            notes.append(f"KL from exact is against unquantised weights, so it includes what -q {weights} loses.")
    if results[0].answer_loss is not None:
        notes.append("Answer loss is the surprise at a fact's number, in nats.")
    if any(each.kl is None for each in results):
        notes.append("A text that is longer than a whole cache can be is not recomputed, and has no KL.")
    return [textwrap.fill(note, width()) for note in notes]


def _agreement_note(results: list[Result]) -> str:
    first = results[0]
    limit = max((each.kl_limit for each in results if each.kl_limit), default=None)
    weights = "weights" if first.quantize == "none" else f"{first.quantize} weights"
    note = f"Logit diff, KL and top-1 are against recomputation with the same {weights}"
    note += f" (KL limit {limit:g})." if limit else "."
    if first.quantize != "none":
        note += " They do not show what quantising the weights loses."
    if first.quantize != "none" and first.backend == "native":
        note += " But quantised weights round activations to 8 bits, which magnifies any error of the cache."
    return note


def _table(results: list[Result], name: Callable[[Result], str]) -> str:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for result in results:
        table.add_column(re.sub("[:, ]", "\n", inert(name(result))), justify="right", overflow="fold")
    for row, cell in _ROWS:
        cells = list(map(cell, results))
        if any(cells):
            table.add_row(row, *cells)
    plain = console(text := io.StringIO())
    plain.width = width()
    plain.print(table)
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def write_pictures(strategies: list[Strategy], to_stderr: bool = False) -> None:
    for strategy in strategies:
        lines = ["", f"{strategy}, {strategy.kv_dtype}", *strategy.cache_manager.draw(width())]
        (notice if to_stderr else write_line)("\n".join(lines))
