"""`kvchat chat`"""

import sys

from ..errors import UsageError
from .complete import print_reply
from .flags import DraftFlag, JsonFlag, ModelFlags, ReplyFlags, StrategyFlag, SystemFlag
from .output import notice, write_line


def chat(
    model: ModelFlags,
    reply: ReplyFlags,
    system: SystemFlag = None,
    as_json: JsonFlag = False,
    strategy: StrategyFlag = "paged",
    draft: DraftFlag = "none",
) -> None:
    """Chat in the terminal. When stdin is not a terminal, each line is a turn."""
    options, engine = reply.options(), model.loader(strategy, sequences=1, draft=draft)()
    conversation, interactive = engine.converse(system), sys.stdin.isatty()
    while True:
        try:
            line = input("> " if interactive else "")
            if line.strip():
                print_reply(conversation.stream(line, options), as_json, engine.strategy.context)
        except EOFError:
            return
        except (KeyboardInterrupt, UsageError) as error:
            if not interactive:
                raise
            write_line()
            notice(str(error))
