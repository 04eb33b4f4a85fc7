"""The results of a comparison, as a table, a chart, pictures, JSON or CSV."""

import csv
import io
import itertools
from dataclasses import asdict, dataclass

from rich import box
from rich.table import Table

from kvchat.diagnostics.compare import Result
from kvchat.diagnostics.workloads import Workload
from kvchat.plugin import Strategy
from kvchat.system.machine import format_bytes

from .output import console, inert, json_number, notice, width, write, write_json, write_line


def _rate(median: float, spread: float) -> str:
    return f"{median:.1f} ±{spread / 2:.0%}" if spread else f"{median:.1f}"


_ROWS = {
    "prefill, tok/s": lambda r: _rate(r.prefill_tok_s, r.prefill_spread),
    "decode, tok/s": lambda r: _rate(r.decode_tok_s, r.decode_spread),
    "first token": lambda r: f"{r.ttft_s:.2f} s",
    "KV reserved": lambda r: format_bytes(r.kv_reserved_bytes),
    "KV used": lambda r: format_bytes(r.kv_used_bytes),
    "KV read a token": lambda r: format_bytes(r.kv_read_bytes_per_token),
    "max logit diff": lambda r: f"{r.max_logit_diff:.2g}",
    "KL": lambda r: f"{r.kl:.1e}",
    "top-1 agreement": lambda r: f"{r.top1_agreement:.1%}",
    "verdict": lambda r: "approximate" if r.kl_limit is None else "agrees" if r.agrees else "DISAGREES",
}


@dataclass(frozen=True)
class Subject:
    """What all results of a comparison have in common."""

    model: str
    quantize: str
    kv_dtype: str

    @classmethod
    def of(cls, model: str, strategy: Strategy) -> "Subject":
        return cls(model, strategy.model.quantize, strategy.kv_dtype)

    @property
    def weights(self) -> str:
        return "exact weights" if self.quantize == "none" else f"{self.quantize} weights"


def write_results_json(results: list[Result], subject: Subject) -> None:
    rows = [asdict(result) | asdict(subject) for result in results]
    write_json({"results": [{key: json_number(value) for key, value in row.items()} for row in rows]})


def write_results_csv(results: list[Result], subject: Subject) -> None:
    rows = [asdict(result) | asdict(subject) for result in results]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write(text.getvalue())


def report(results: list[Result], workloads: list[Workload], subject: Subject) -> str:
    count = len(results) // len(workloads)
    columns = max((width() - 17) // 20, 1)
    lines = [f"{subject.model}, {subject.weights}, {subject.kv_dtype} cache"]
    for index, workload in enumerate(workloads):
        lengths = sorted({len(prompt) for prompt in workload.prompts})
        prompts = f"{lengths[0]}-{lengths[-1]}" if len(lengths) > 1 else lengths[0]
        lines.append(
            f"{len(workload.prompts)} x (depth {len(workload.context[0])}, prefill {prompts}, "
            f"decode {len(workload.steps[0])}) on the {results[0].backend} back end"
        )
        own = results[index * count : (index + 1) * count]
        lines += [_table(own[first : first + columns]) for first in range(0, count, columns)]
    if len(workloads) > 1:
        lines.append(_chart([results[index::count] for index in range(count)], workloads))
    limit = next((f" (KL limit {each.kl_limit:g})" for each in results if each.kl_limit), "")
    timing = "Medians ± half the range" if any(each.decode_spread for each in results) else "One timed run each"
    lines.append(f"{timing}. Agreement is with recomputation{limit}.")
    if subject.quantize != "none":
        lines.append(f"That uses the same {subject.weights}, so the KL leaves out what quantising them loses.")
    return "\n".join(lines)


def _table(results: list[Result]) -> str:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for result in results:
        table.add_column(inert(result.strategy).replace(":", "\n").replace(",", "\n"), justify="right", overflow="fold")
    for name, cell in _ROWS.items():
        table.add_row(name, *map(cell, results))
    plain = console(text := io.StringIO())
    plain.width = width()
    plain.print(table)
    return "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines())


def _chart(series: list[list[Result]], workloads: list[Workload]) -> str:
    import plotext

    lengths = [len(each.context[0]) + len(each.prompts[0]) for each in workloads]
    figure = plotext.figure
    legend = []
    plotext.terminal.limit(False, False)
    figure.clear()
    for results, marker in zip(series, itertools.cycle("*o+x#@")):
        figure.draw(figure.signal(lengths, [1000 / each.decode_tok_s for each in results], marker=marker).lines())
        legend.append(f"  {marker} {results[0].strategy}")  # plotext's own legend would cover the lines
    figure.ruler("x").ticks(lengths, [str(length) for length in lengths])
    figure.title("milliseconds per token against context length")
    figure.plot_size(min(width(), 100), 18)
    lines = [line.rstrip() for line in figure.build().string(colorless=True).splitlines()]
    return "\n".join([*lines, *legend, ""])


def write_pictures(strategies: list[Strategy], to_stderr: bool = False) -> None:
    for strategy in strategies:
        (notice if to_stderr else write_line)("\n".join(["", str(strategy), *strategy.draw(width())]))
