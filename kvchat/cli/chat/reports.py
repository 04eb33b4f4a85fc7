"""What /history, /model, /stats, /cache and /compare show."""

from functools import partial
from typing import TYPE_CHECKING

from kvchat import Transcript, UsageError, internals
from kvchat.cli.compare import exact_strategies, run_with_progress
from kvchat.cli.output import aside, notice, width
from kvchat.cli.transcripts import readable_text
from kvchat.core.wording import counted
from kvchat.system.machine import format_bytes

from .display import decode_rate
from .session import Session

if TYPE_CHECKING:
    from kvchat.plugin import Strategy


def history(transcript: Transcript, turns: int | None) -> None:
    first = max(transcript.turns - turns, 0) if turns else 0
    if transcript.system is not None and turns is None:
        aside("System prompt")
        notice(f"{transcript.system}\n")
    if not transcript.turns:
        notice("There is no turn yet.")
    hidden_turns = transcript.hidden // 2
    for turn in range(first, transcript.turns):
        question, reply = (message["content"] for message in transcript.messages[2 * turn : 2 * turn + 2])
        aside(f"Turn {turn + 1}{', which the model no longer sees' if turn < hidden_turns else ''}")
        notice("> " + question.replace("\n", "\n  "))
        reply = readable_text(reply)
        notice(reply if turn == transcript.turns - 1 else f"{reply}\n")


def models(current: str) -> None:
    others = [model for model in internals.describe_all() if model.runs and model.id != current]
    notice(f"Using {current}." + (" Also downloaded:" if others else ""))
    for model in others:
        notice(f"{format_bytes(model.size_bytes):>9}  {model.id}")


def _usage(strategy: "Strategy") -> str:
    usage = strategy.usage()
    used, reserved, read = map(format_bytes, (usage.used, usage.reserved, usage.read))
    rows = f"{used} used of {reserved} reserved; a token reads {read}"
    if not usage.state:
        return rows
    return f"{rows}; recurrent state {format_bytes(usage.state)}, checkpoints {format_bytes(usage.checkpoints)}"


def statistics(session: Session) -> None:
    conversation = session.conversation
    transcript = session.transcript
    last = session.last
    strategy = session.engine.strategy
    record = session.record
    backend = strategy.model.backend
    weights = strategy.model.quantize
    with conversation.cached() as sequence:
        usage = _usage(strategy)
        forgotten = f", {sequence.forgotten:,} more forgotten" if sequence and sequence.forgotten else ""
    seen = transcript.turns - transcript.hidden // 2
    lines = {
        "model": f"{session.loading.model}, {'exact' if weights == 'none' else weights} weights",
        "back end": f"{backend.name}: {backend.describe()}",
        "cache": f"{strategy}, {strategy.kv_dtype}: {usage}",
        "context": f"{session.cached_tokens:,} of {session.engine.strategy.capacity:,} tokens cached{forgotten}",
        "turns": f"{transcript.turns}, of which the model sees {'parts of ' if forgotten else ''}{seen}",
        "saved in": str(record.claim.path) if record.claim and record.name else "nowhere",
    }
    if last and last.token_ids:
        computed = len(last.prompt_ids) - last.cached_tokens
        rate = decode_rate(last)
        lines["last prompt"] = f"{last.cached_tokens:,} reused, {computed:,} computed in {last.timings.prefill_s:.2f} s"
        lines["last reply"] = counted(len(last.token_ids), "token") + (f" at {rate:.1f} tok/s" if rate else "")
    notice("\n".join(f"{topic:<13}{text}" for topic, text in lines.items()))


def cache_picture(session: Session) -> None:
    strategy = session.engine.strategy
    with session.conversation.cached():
        lines = [f"{strategy}: {_usage(strategy)}", *strategy.cache_manager.draw(width())]
    notice("\n".join(lines))


def comparison(session: Session) -> None:
    transcript = session.transcript
    messages = transcript.require_turn("compare")
    engine = session.engine

    from kvchat.cli.tables import report
    from kvchat.diagnostics.compare import Comparison
    from kvchat.diagnostics.contender import Contender
    from kvchat.diagnostics.workloads import last_turn

    live = engine.strategy
    visible = messages[min(transcript.hidden, len(messages) - 2) :]
    workload = last_turn(visible, partial(engine.encode, system=transcript.system), live.max_text_tokens)
    if not workload.steps[0]:
        raise UsageError("The last reply is empty, so there is nothing to compare. Try /retry first.")
    others = [str(each) for each in exact_strategies() if str(each) != str(live)]
    if workload.length > live.seat_tokens:
        notice(f"The chat is longer than a slab of {live.seat_tokens} tokens, so only {live} can hold it.")
        others = []
    contenders = [Contender.beside(live, each, batch=1) for each in (str(live), *others)]
    with session.conversation.cached() as sequence:
        for contender in contenders:
            contender.start_from(live, sequence, workload)
    results = run_with_progress(Comparison(session.loading.model, contenders, repeats=1), [workload])
    notice(report(results, [workload]))
