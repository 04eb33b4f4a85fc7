"""`kvchat chat`"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

import typer

from ..errors import UsageError
from .complete import print_reply
from .flags import DraftFlag, JsonFlag, ModelFlags, ReplyFlags, StrategyFlag, SystemFlag
from .inputs import as_text, read_lines
from .output import notice

COMMANDS = "/clear forgets the conversation, and /exit or Ctrl-D ends it. Begin a message with // to send a /."


def chat(
    model: ModelFlags,
    reply: ReplyFlags,
    system: SystemFlag = None,
    as_json: JsonFlag = False,
    strategy: StrategyFlag = "paged",
    draft: DraftFlag = "none",
) -> None:
    """Chat in the terminal.

    When stdin is not a terminal, each line is a turn or a slash command.
    """
    options, system = reply.options(), system and as_text(system, "--system")
    engine = model.loader(strategy, sequences=1, draft=draft)()
    conversation, interactive, failed = engine.converse(system), bool(sys.stdin and sys.stdin.isatty()), False
    if interactive:
        notice(f"{model.model}, {engine.strategy}, {engine.strategy.model.backend.describe()}. /help for commands.")
    for line in _typed_lines() if interactive else (line for _, line in read_lines(None)):
        try:
            if isinstance(line, UsageError):
                raise line
            text = as_text(line, "The message")
            if not text.startswith("/") or text.startswith("//"):
                print_reply(conversation.stream(text.removeprefix("/"), options), as_json, engine.strategy.context)
            elif text.strip() == "/exit":
                break
            elif text.strip() == "/clear":
                conversation.messages.clear()
            elif text.strip() == "/help":
                notice(COMMANDS)
            else:
                raise UsageError(f"{text.split()[0]} is not a command. {COMMANDS}")
        except UsageError as error:
            notice(f"Error: {error}")
            failed = True
        except KeyboardInterrupt:
            if not interactive:
                raise
            notice("")
    if failed and not interactive:
        raise typer.Exit(2)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # gives input() editing keys and history
    while True:
        try:
            if not sys.stdout.isatty():  # input() would put its prompt among the replies
                print("> ", end="", file=sys.stderr, flush=True)
            if (line := input("> " if sys.stdout.isatty() else "")).strip():
                yield line
        except KeyboardInterrupt:
            notice("")
        except EOFError:
            notice("")
            return
