"""`kvchat chat`: its flags. All that is slow to import waits until it runs."""

from functools import partial
from typing import Annotated, Any

import typer

from kvchat import UsageError
from kvchat.cli import saved_chats
from kvchat.cli.command import Command
from kvchat.cli.flags import DraftFlag, FileFlag, JsonFlag, ModelFlags, StrategyFlag, SystemFlag, option
from kvchat.cli.inputs import as_text
from kvchat.cli.output import notice
from kvchat.cli.reply_flags import ReplyFlags

LATEST = "\0"  # which no real argument can be


class ChatCommand(Command):
    """Typer has no flag whose value is optional, so a bare --resume is given one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        bare = [arg == "--resume" and after.startswith("-") for arg, after in zip(args, [*args[1:], "-"])]
        filled = [f"{arg}={LATEST}" if fill and not ctx.resilient_parsing else arg for arg, fill in zip(args, bare)]
        return super().parse_args(ctx, filled)


def chat(
    invocation: typer.Context,
    model: ModelFlags,
    reply: ReplyFlags,
    system: SystemFlag = None,
    file: FileFlag = None,
    resume: Annotated[
        str | None,
        option("--resume", "[NAME]", "Go on with a saved chat. Default: the latest.", autocompletion=saved_chats.names),
    ] = None,
    save: Annotated[str | None, option("--save", "NAME", "Save under this name. Default: the date and time.")] = None,
    no_save: Annotated[bool, option("--no-save", None, "Store nothing of this chat, nor what is typed.")] = False,
    plain: Annotated[bool, option("--plain", None, "Show replies as they are, not as Markdown.")] = False,
    as_json: JsonFlag = False,
    strategy: StrategyFlag = "paged",
    draft: DraftFlag = "auto",
) -> None:
    """Chat in the terminal.

    /help lists the commands and keys. When stdin is not a terminal, each line is a turn or a slash command.

    \b
      kvchat chat
      kvchat chat --save trip --system "You are a travel agent."
      kvchat chat -f report.md -f notes/
      kvchat chat --resume trip -s static-masked
      printf 'Name a river.\\nHow long is it?\\n' | kvchat chat --no-save --json
    """
    from .display import choose_display
    from .files import attachments
    from .loop import run_chat
    from .record import Record
    from .remembered import recall
    from .session import Session

    is_given = partial(_is_given, invocation)
    system = system and as_text(system, "--system")
    if no_save and save is not None:
        raise UsageError("--save and --no-save contradict each other. Drop one.")
    attached = {str(path): attachments(path) for path in file or ()}
    with Record(autosave=not no_save) as record:
        if resume is not None:
            record.open(saved_chats.latest_name() if resume == LATEST else resume)
            model, strategy = recall(record.transcript, model, strategy, is_given)
        options = reply.options(as_json, saved_tools=record.transcript.settings.get("tools"))
        flagged = {name: value for name, value in vars(options).items() if is_given(name)}
        display = choose_display(as_json, plain, reply.hide_reasoning)
        session = Session(model, strategy, draft, record, flagged, display)
        if save is not None:
            record.rename(save)
        if system is not None:
            if record.transcript.messages and system != record.transcript.system:
                notice("--system replaces the saved system prompt.")
            record.transcript.system = system
        for path, found in attached.items():
            session.attach(path, found)
        run_chat(session, under_torchrun=bool(model.parallel))


def _is_given(invocation: typer.Context, parameter: str) -> bool:
    source = invocation.get_parameter_source(parameter)
    return source is not None and source.name != "DEFAULT"
