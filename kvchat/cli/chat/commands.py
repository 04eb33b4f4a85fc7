"""The slash commands. What they say goes to stderr, since stdout is for replies."""

import gc
import inspect
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from kvchat import UsageError
from kvchat.cli import saved_chats
from kvchat.cli.conversations import listing
from kvchat.cli.flags import model_names, strategy_names
from kvchat.cli.json_inputs import read_schema
from kvchat.cli.output import aside, excerpt, notice, width
from kvchat.cli.transcripts import readable_text
from kvchat.core.attachments import typed_part
from kvchat.core.errors import suggestion
from kvchat.internals import model_name

from . import clipboard, files, reports, settings
from .session import Session

KEYS = """\
Alt-Enter             Start a new line.
Ctrl-R                Search what you typed before.
Ctrl-X Ctrl-E         Write the message in $EDITOR.
Ctrl-C                Stop a reply, or clear the line.
//                    Begin a message with a /."""
_OTHER_NAMES = {
    **dict.fromkeys(["/quit", "/bye", "/q"], "/exit"),
    **dict.fromkeys(["/redo", "/again", "/regen", "/regenerate"], "/retry"),
    **dict.fromkeys(["/reset", "/new"], "/clear"),
    **{f"/{name}": f"/set {name}" for name in [*settings.NAMES, "temp"]},
    "/?": "/help",
}


class EndOfChat(Exception):
    pass


@dataclass(frozen=True)
class Command:
    name: str
    argument: str  # as /help shows it; in brackets if optional
    help: str
    run: Callable[..., None]
    choices: Callable[[], Iterable[str]]

    @property
    def takes_path(self) -> bool:
        return "PATH" in self.argument


COMMANDS: dict[str, Command] = {}


def command(usage: str, choices: Callable[[], Iterable[str]] = tuple) -> Callable[[Callable[..., None]], None]:
    def register(run: Callable[..., None]) -> None:
        name, _, argument = usage.partition(" ")
        COMMANDS[name] = Command(name, argument, inspect.getdoc(run) or "", run, choices)

    return register


def run_line(session: Session, line: str) -> None:
    name, argument = (*line.split(maxsplit=1), "")[:2]
    found = COMMANDS.get(name)
    if not line.startswith("/") or ("\n" in line.strip() and not found):  # pasted code may begin with a comment
        return session.send(line)
    if line.startswith("//"):
        return session.send(line[1:])
    if not found:
        hint = _hint(name, session)
        raise UsageError(f"{excerpt(name, 40)} is not a command. {hint} Begin a message with // to send a /.")
    if argument and not found.argument:
        raise UsageError(f"{name} takes nothing after it. Give it alone.")
    if not argument and found.argument and not found.argument.startswith("["):
        raise UsageError(f"{name} needs more: {name} {found.argument}")
    return found.run(session, *([argument.strip()] if found.argument else []))


def _hint(typed: str, session: Session) -> str:
    name = typed.lower().replace("_", "-")
    if name in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[name]}?"
    # Following a wrong guess must lose nothing.
    discarding = ["/undo", "/retry", *(["/clear", "/load", "/exit"] if session.record.behind else [])]
    harmless = [each for each in COMMANDS if each not in discarding]
    return suggestion(name, harmless, "/help lists them.")


def recap(session: Session) -> None:
    """Shows where a resumed or loaded conversation left off."""
    transcript = session.transcript
    if transcript.messages:
        question, reply = (message["content"] for message in transcript.messages[-2:])
        changed = f", with {settings.describe(session.settings)}" if session.settings else ""
        if transcript.system is not None:
            aside(f"System prompt: {excerpt(transcript.system, width() - 16)}")
        aside(f"Going on after turn {transcript.turns}{changed}:")
        aside(f"> {excerpt(typed_part(question), width() - 3)}")
        session.display.for_options(session.options).show_again(reply)


@command("/help")
def _help(session: Session) -> None:
    """List the commands and keys."""
    notice("\n".join([*(f"{f'{each.name} {each.argument}':<22}{each.help}" for each in COMMANDS.values()), "", KEYS]))


@command("/clear")
def _clear(session: Session) -> None:
    """Start a new conversation, with the same settings."""
    name = session.clear()
    aside(f"A new conversation. The old one is saved as {name}." if name else "A new conversation.")


@command("/system [TEXT]", lambda: ["default"])
def _system(session: Session, text: str) -> None:
    """Show or set the system prompt; `off` or `default` removes it."""
    if text:
        session.transcript.system = None if text in ("off", "default") else text
        session.record.changed()
    system = session.transcript.system
    notice("System prompt: the chat template's own, if it has one." if system is None else f"System prompt: {system}")


@command("/set [NAME VALUE]", lambda: settings.NAMES)
def _set(session: Session, text: str) -> None:
    """Show or change sampling; `default` undoes a change."""
    name, value = settings.split(text) if text else (None, "")
    if name and value:
        return aside(settings.describe(session.change_setting(name, settings.parse(name, value))))
    resolved = vars(session.engine.with_defaults(session.options))
    names = [name] if name else [each.replace("-", "_") for each in settings.NAMES]
    return notice(settings.describe({each: resolved[each] for each in names}, separator="\n"))


@command("/schema [PATH|JSON]")
def _schema(session: Session, text: str) -> None:
    """Show or set the JSON schema that answers obey; `off` removes it."""
    if text in ("off", "default"):
        session.change_setting("schema", None)
    elif text:
        session.change_setting("schema", read_schema(files.json_or_path(text), "The schema"))
    schema = session.options.schema
    notice("Answers obey no schema." if schema is None else f"Answers obey {json.dumps(schema, ensure_ascii=False)}")


@command("/retry")
def _retry(session: Session) -> None:
    """Answer the last message again."""
    session.retry()
    if session.engine.with_defaults(session.options).temperature == 0:
        aside("At temperature 0 a message always gets the same reply. Try /set temperature 0.7.")


@command("/edit")
def _edit(session: Session) -> None:
    """Change the last message in $EDITOR, and answer it anew."""
    if not session.edit():
        aside("The message is unchanged or empty, so its reply stands. /retry answers it again.")


@command("/undo")
def _undo(session: Session) -> None:
    """Take back the last message and its reply, or a /file that came after it."""
    if pending := session.drop_pending():
        if pending.files:
            notice(f"No longer attached: {', '.join(pending.files)}.")
        else:
            aside(f"Took back, unanswered: {excerpt(pending.line, width() - 24)}")
        return
    question, attached = session.undo()
    aside(f"Took back: {excerpt(question, width() - 12)}")
    if attached:
        notice(f"No longer attached: {', '.join(attached)}. /file attaches a file again.")
    if not session.record.autosave and session.record.name:
        notice(f"Because of --no-save, {session.record.name} stays as it was saved. /save writes it again.")


@command("/continue")
def _continue(session: Session) -> None:
    """Go on with a reply that was cut short."""
    session.continue_reply()
    if session.last and not session.last.text:
        aside("The model has nothing to add.")


@command("/file PATH")
def _file(session: Session, text: str) -> None:
    """Attach a text file, a folder or a pattern to the next message."""
    found = files.attachments(Path(files.unquoted(text)))
    attachments = session.attachments | found
    label = next(iter(found)) if len(found) == 1 else f"{text} ({len(found)} files)"
    tokens = files.require_room(session.engine, label, list(attachments.values()))
    session.attach(text, found)
    if len(found) > 1:
        aside("\n".join(found))
    aside(f"{label} goes with your next message, which makes {tokens:,} tokens so far.")


@command("/history [N]")
def _history(session: Session, text: str) -> None:
    """Show the conversation, or its last N turns."""
    if text and not re.fullmatch("0*[1-9][0-9]{0,17}", text):
        raise UsageError(f"/history takes a number of turns, at least 1; got {text[:40]!r}.")
    reports.history(session.transcript, int(text) if text else None)


@command("/copy")
def _copy(session: Session) -> None:
    """Copy the last reply to the clipboard."""
    reply = readable_text(session.transcript.require_turn("copy")[-1]["content"])
    if not reply:
        raise UsageError("The last reply is empty, so there is nothing to copy. Try /retry first.")
    if clipboard.copy(reply):
        aside("Copied the last reply.")
    else:
        aside("Asked the terminal to copy the last reply. If it does not allow that (OSC 52), use /export.")


@command("/save [NAME]")
def _save(session: Session, name: str) -> None:
    """Save the conversation, under this name from now on."""
    if name:
        session.record.rename(name)
    later = "" if session.record.autosave else " Later turns are not, because of --no-save."
    aside(f"Saved as {session.record.save()}.{later}")


@command("/load [NAME]", saved_chats.names)
def _load(session: Session, name: str) -> None:
    """Open a saved conversation, or list them."""
    if not name:
        return notice("\n".join(listing()) or "There is no saved conversation yet.")
    session.load(name)
    return recap(session)


@command("/export [PATH]")
def _export(session: Session, text: str) -> None:
    """Write the conversation as Markdown, or as .json."""
    session.transcript.require_turn("export")
    path = files.absolute(files.unquoted(text)) if text else files.unused_path(session.record.name or "chat")
    files.export(session.transcript, path)
    aside(f"Wrote {path}.")


@command("/stats")
def _stats(session: Session) -> None:
    """Show the model, the context and the last reply's speed."""
    reports.statistics(session)


@command("/model [NAME]", model_names)
def _model(session: Session, text: str) -> None:
    """Go on with another model, or list the downloaded ones."""
    if not text:
        return reports.models(session.loading.model)
    model = files.unquoted(text) or text
    if model_name(model) == session.loading.model:
        return aside(f"Already using {session.loading.model}.")
    session.switch_model(model)
    later = " It reads the conversation with your next message." if session.transcript.messages else ""
    return aside(f"Now {session.loading.model}.{later}")


@command("/strategy [NAME]", strategy_names)
def _strategy(session: Session, strategy: str) -> None:
    """Move the conversation to another cache strategy."""
    if not strategy:
        return notice(f"Using {session.engine.strategy}. Registered: {', '.join(strategy_names())}.")
    held, moved = session.switch_strategy(strategy)
    if moved == held:
        fate = f"{moved:,} cached tokens came along"
    elif moved:
        fate = f"{moved:,} of {held:,} cached tokens came along, and the rest is computed again"
    else:
        fate = "it needs other keys and values, so the text is computed again"
    return aside(f"Now {session.engine.strategy}; {fate}.")


@command("/cache")
def _cache(session: Session) -> None:
    """Draw what the cache holds and reads."""
    reports.cache_picture(session)


@command("/compare")
def _compare(session: Session) -> None:
    """Run the last turn through this strategy, and those that keep every token."""
    reports.comparison(session)
    gc.collect()  # its caches may be in cycles, and are large


@command("/exit")
def _exit(session: Session) -> None:
    """End the chat, as Ctrl-D does."""
    raise EndOfChat
