"""The layout of --help: what the command does, its flags under headings, and last its examples."""

import inspect
from typing import Any

from typer.core import TyperGroup

# Flags by their parameters' names. One that is not listed comes first, as the command's own.
SECTIONS = {
    "Input": "file input_first raw system batch",
    "Tokens to feed, without a prompt": "text recall depth prompt_tokens batch_size shared_prefix ragged sweep",
    "Output": "as_json as_csv plain hide_reasoning top_logprobs prompt_logprobs show_cache",
    "Length": "max_tokens stop ignore_eos",
    "Sampling": "temperature seed top_k top_p min_p repetition_penalty frequency_penalty presence_penalty samples",
    "Constraints and tools": "schema regex choice tools tool_choice parallel_tool_calls",
    "Model": "model quantize chat_template template_var draft",
    "Cache": "strategy context kv_dtype max_batch prompt_cache",
    "Machine": "backend device threads parallel",
}
_EXAMPLES_MARK = "\b"  # in a command's docstring


class HelpLayout:
    """Mixed into typer's commands. Its own panels would need rich, which is slow to import and reads markup."""

    help: str | None

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(inspect.cleandoc(self.help or "").partition(_EXAMPLES_MARK)[0].strip())

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        examples = inspect.cleandoc(self.help or "").partition(_EXAMPLES_MARK)[2]
        formatter.write(f"\nExamples:{examples}\n")


class Group(HelpLayout, TyperGroup):
    pass


def write_flags(parameters: list[Any], ctx: Any, formatter: Any) -> None:
    rows = {each.name: row for each in parameters if (row := each.get_help_record(ctx))}
    sections = {title: [rows.pop(name) for name in names.split() if name in rows] for title, names in SECTIONS.items()}
    for title, listed in ({"Options": list(rows.values())} | sections).items():
        if listed:
            with formatter.section(title):
                formatter.write_dl(listed)
