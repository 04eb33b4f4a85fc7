"""KV caches on disk: those beside conversations, which share a budget, and --prompt-cache files."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from kvchat.core.errors import KvchatError, ModelError, UsageError
from kvchat.system.machine import format_bytes
from kvchat.system.storage import size_of

from . import transcripts
from .output import notice

if TYPE_CHECKING:
    from kvchat.api.engine import Engine
    from kvchat.cache.strategy import Sequence

BUDGET_VARIABLE, DEFAULT_BUDGET_MB = "KVCHAT_KV_BUDGET_MB", 4000


def budget() -> float:
    """In bytes."""
    text = os.environ.get(BUDGET_VARIABLE) or str(DEFAULT_BUDGET_MB)
    with suppress(ValueError):
        if 0 <= (megabytes := float(text)) < math.inf:
            return megabytes * 1e6
    raise UsageError(f"{BUDGET_VARIABLE} must be a number of megabytes, 0 or more; got {text!r}.")


def beside_conversations() -> list[Path]:
    """The oldest first, half-written ones included."""
    found = (
        path for pattern in ("*.safetensors", ".*.safetensors~*.tmp") for path in transcripts.folder().glob(pattern)
    )
    return sorted(found, key=transcripts.modified)


def keep_within_budget(path: Path, engine: "Engine", sequence: "Sequence") -> None:
    """Losing a cache costs only time, so a failure is a notice."""
    allowed, needed = budget(), len(sequence) * (engine.strategy.cache.shape.slot_bytes + 8) + 1000
    if not allowed:
        return
    if needed > allowed:
        notice(f"Not saving the KV cache: {format_bytes(needed)} exceeds {BUDGET_VARIABLE}. Resuming will compute it.")
    fits = needed <= allowed
    try:
        others = {each: size_of(each) for each in beside_conversations() if each != path or not fits}
        while others and sum(others.values()) > allowed - needed * fits:
            del others[oldest := next(iter(others))]
            oldest.unlink(missing_ok=True)
        if fits:
            engine._store(path, sequence)
    except (OSError, ModelError) as error:
        reason = (error.strerror or error) if isinstance(error, OSError) else "another rank has ended"
        notice(f"Cannot save the KV cache ({reason}). Resuming will compute it.")


class PromptCache:
    """A file of the user's choosing, so it is replaced only if it is a cache."""

    def __init__(self, path: Path) -> None:
        from kvchat.cache.snapshot import is_snapshot

        self._path = Path(os.path.realpath(path))
        try:
            if not self._path.parent.is_dir():
                raise UsageError(f"There is no folder {path.parent} for --prompt-cache. Create it first.")
            if path.exists() and not (path.is_file() and (not path.stat().st_size or is_snapshot(path))):
                raise UsageError(f"{path} is not a prompt cache, and was left as it is. Name another file.")
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error

    @contextmanager
    def sequence(self, engine: "Engine", prompt_tokens: int) -> Iterator["Sequence"]:
        """Holds what the file does. The file then gets the prompt, or as much as Ctrl-C left time for."""
        sequence = engine._restored(self._path)
        held = list(sequence.tokens)
        try:
            yield sequence
        except (KeyboardInterrupt, typer.Exit):  # the latter is a closed pipe
            self._update(engine, sequence, held, prompt_tokens)
            raise
        self._update(engine, sequence, held, prompt_tokens)

    def _update(self, engine: "Engine", sequence: "Sequence", held: list[int], prompt_tokens: int) -> None:
        computed = sequence.tokens[:prompt_tokens]
        try:
            if computed != held[: len(computed)]:
                engine._store(self._path, sequence, len(computed))
        except OSError as error:
            raise KvchatError(f"Cannot write {self._path}: {error.strerror or error}. Name another file.") from error
