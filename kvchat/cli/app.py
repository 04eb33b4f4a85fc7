"""The commands. Each imports what is slow only when it runs."""

import os
import traceback
from importlib.metadata import version
from typing import Annotated

import typer

from kvchat import KvchatError, UsageError
from kvchat.system.interrupts import interrupts

from .cache import cache
from .chat import ChatCommand, chat
from .command import Command, with_flag_groups
from .compare import compare
from .complete import complete
from .conversations import conversations
from .doctor import doctor
from .help import Group
from .models import models
from .output import explained, notice, set_up_output, write_line
from .ranks import among_ranks
from .remedies import explain_refusal
from .serve import serve
from .strategies import strategies

app = typer.Typer(
    cls=Group, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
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
      kvchat serve
      kvchat compare --show-cache
    """


for command in (chat, complete, serve, compare, models, conversations, strategies, doctor, cache):
    app.command(cls=ChatCommand if command is chat else Command)(with_flag_groups(command))


def run_command(arguments: list[str]) -> int:
    """Returns the exit status."""
    set_up_output()
    try:
        with among_ranks(arguments):
            return int(app(arguments or ["--help"], prog_name="kvchat", standalone_mode=False) or 0)
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as error:
        notice(f"Error: {explain_refusal(error)}")
        return error.exit_code
    except Exception as error:
        if os.environ.get("KVCHAT_DEBUG") == "1":
            traceback.print_exc()
        if isinstance(error, KvchatError):
            notice(f"Error: {explained(error)}")
            return 2 if isinstance(error, UsageError) else 1
        if interrupts.was_just_raised:  # inside an import, it can come out as any error
            raise KeyboardInterrupt from None
        summary = " ".join(str(error).split())[:300]
        notice(f"Error: unexpected {type(error).__name__}: {summary}\nSet KVCHAT_DEBUG=1 for the traceback.")
        return 1
