"""The layout of --help: what the command does, its flags under headings, and last its examples."""

import inspect
from typing import Any

from typer.core import TyperGroup

from kvchat.internals import DECLARED, OUTPUT

# Flags by their parameters' names. Options name their own heading. Any other flag comes first, as the command's own.
SECTIONS = {
    "Input": "file input_first raw system batch",
    "Tokens to feed, without a prompt": (
        "text recall facts windows depth prompt_tokens batch_size shared_prefix ragged sweep"
    ),
    "Output": "as_json as_csv plain samples hide_reasoning show_cache",
    **{each.heading: "" for each in DECLARED.values() if each.heading not in ("", OUTPUT)},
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
    sections = {}
    for title, names in SECTIONS.items():
        options = [name for name, declared in DECLARED.items() if declared.heading == title]
        sections[title] = [rows.pop(name) for name in (*names.split(), *options) if name in rows]
    for title, listed in ({"Options": list(rows.values())} | sections).items():
        if listed:
            with formatter.section(title):
                formatter.write_dl(listed)
