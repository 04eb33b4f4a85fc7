"""The commands. Each imports what is slow only when it runs."""

from importlib.metadata import version
from typing import Annotated

import typer

from .cache import cache
from .chat import ChatCommand, chat
from .compare import compare
from .complete import complete
from .conversations import conversations
from .doctor import doctor
from .flags import with_flag_groups
from .output import write_line
from .strategies import strategies

app = typer.Typer(
    rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)


def _show_version(wanted: bool) -> None:
    if wanted:
        write_line(f"kvchat {version('kvchat')}")
        raise typer.Exit


@app.callback()
def kvchat(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Chat with Llama-family checkpoints, through the KV cache strategy of your choice.

    \b
      kvchat chat
      kvchat chat --resume
      kvchat complete "Why is the sky blue?"
      kvchat compare --show-cache
    """


for command in (chat, complete, compare, conversations, strategies, doctor, cache):
    app.command(cls=ChatCommand if command is chat else None)(with_flag_groups(command))
