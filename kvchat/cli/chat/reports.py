"""What /stats, /cache and /compare show."""

from typing import TYPE_CHECKING

from kvchat.cli.compare import run_with_progress, working_strategies
from kvchat.cli.output import notice, width
from kvchat.core.errors import UsageError
from kvchat.system.machine import format_bytes

from .display import decode_rate
from .session import Session

if TYPE_CHECKING:
    from kvchat.cache.strategy import Strategy

MOST_COMPARED_STEPS = 64


def _usage(strategy: "Strategy") -> str:
    usage = strategy.usage()
    used, reserved, read = map(format_bytes, (usage.used, usage.reserved, usage.read))
    return f"{used} used of {reserved} reserved; a token reads {read}"


def statistics(session: Session) -> None:
    sequence, transcript, last = session.conversation._sequence, session.transcript, session.last
    strategy, record = session.engine.strategy, session.record
    backend, weights = strategy.model.backend, strategy.model.backend.quantize
    lines = {
        "model": f"{session.loading.model}, {'exact' if weights == 'none' else weights} weights",
        "back end": f"{backend.name}: {backend.describe()}",
        "cache": f"{strategy}, {strategy.kv_dtype}: {_usage(strategy)}",
        "context": f"{len(sequence) if sequence else 0:,} of {strategy.context:,} tokens cached",
        "turns": f"{transcript.turns}, of which the model sees {transcript.turns - transcript.hidden // 2}",
        "saved in": str(record.claim.path) if record.claim and record.name else "nowhere",
    }
    if last and last.token_ids:
        computed, rate = len(last.prompt_ids) - last.cached_tokens, decode_rate(last)
        lines["last prompt"] = f"{last.cached_tokens:,} reused, {computed:,} computed in {last.timings.prefill_s:.2f} s"
        lines["last reply"] = f"{len(last.token_ids):,} tokens{f' at {rate:.1f} tok/s' if rate else ''}"
    notice("\n".join(f"{topic:<13}{text}" for topic, text in lines.items()))


def cache_picture(session: Session) -> None:
    strategy = session.conversation._engine.strategy  # with a saved cache in place
    notice("\n".join([f"{strategy}: {_usage(strategy)}", *strategy.draw(width())]))


def comparison(session: Session) -> None:
    session.turns_so_far("compare")
    conversation, engine = session.conversation, session.engine

    from kvchat.cache import snapshot
    from kvchat.cache.strategy import common_prefix
    from kvchat.cli.tables import report
    from kvchat.diagnostics.compare import Contender, Workload

    before, question, reply = conversation._last_turn()
    live, held = engine.strategy, conversation._sequence
    engine._prompter.require_room(before + question)
    if not (steps := reply[: min(MOST_COMPARED_STEPS, live.context - len(before + question))]):
        raise UsageError("The last reply is empty, so there is nothing to compare. Try /retry first.")
    earlier = snapshot.take(live, held, common_prefix(held.tokens, before)) if held else None
    contenders = [Contender(engine._attach(name, 1), 1) for name in dict.fromkeys([str(live), *working_strategies()])]
    for each in contenders:
        if earlier and snapshot.mask_of(each.strategy) == snapshot.mask_of(live):
            snapshot.restore(each.strategy, each.sequences[0], earlier)
    workloads = [Workload([before], [question], [steps])]
    notice(report(run_with_progress(contenders, workloads, repeats=1), workloads))
