"""KV caches on disk: those beside conversations, which share a budget, and --prompt-cache files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from kvchat import KvchatError, ModelError, UsageError
from kvchat.core.budgets import KV_VARIABLE, kv_budget
from kvchat.system.machine import format_bytes
from kvchat.system.storage import delete_oldest, modified, remove_temporaries_of, size_of

from . import saved_chats
from .output import notice

if TYPE_CHECKING:
    from kvchat import Conversation, Engine, Stream


def beside_conversations() -> list[Path]:
    """The oldest first."""
    paths = saved_chats.folder().glob("*.safetensors")
    return sorted(filter(saved_chats.is_own_cache, paths), key=modified)


def keep_within_budget(path: Path, engine: "Engine", conversation: "Conversation") -> None:
    """Losing a cache costs only time, so a failure is a notice."""
    from kvchat.system.block_store import BlockStore

    allowed = kv_budget()
    if not allowed:
        return
    try:
        content = conversation.savable_bytes
        if not content:
            return
        needed = content + 1000 + 200 * len(engine.strategy.model.layers)  # with the header
        if needed > allowed:
            size = format_bytes(needed)
            notice(f"Not saving the KV cache: {size} exceeds {KV_VARIABLE}. Resuming will compute it.")
            delete_oldest(beside_conversations(), down_to=allowed)
            return
        delete_oldest([each for each in beside_conversations() if each != path], down_to=allowed - needed)
        BlockStore(allowed).make_room(needed - size_of(path))
        if saved_chats.is_own_cache(path) and not engine.can_save_cache(path):  # its header is damaged
            path.unlink()
        conversation.save_cache(path)
    except (OSError, KvchatError) as error:
        notice(f"Cannot save the KV cache ({_reason(error)}). Resuming will compute it.")


def _reason(error: Exception) -> str:
    if isinstance(error, ModelError):
        return "another rank has ended"
    cause = error if isinstance(error, OSError) else error.__cause__
    return str(getattr(cause, "strerror", None) or cause or error)


class PromptCache:
    """A file of the user's choosing, so it is replaced only if it is a cache."""

    def __init__(self, path: Path) -> None:
        from kvchat import Engine

        self._path = Path(os.path.realpath(path))
        try:
            if not self._path.parent.is_dir():
                raise UsageError(f"There is no folder {path.parent} for --prompt-cache. Create it first.")
            if not Engine.can_save_cache(path):
                raise UsageError(f"{path} is not a prompt cache, and was left as it is. Name another file.")
            remove_temporaries_of(self._path)
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error

    @contextmanager
    def used_for(self, engine: "Engine", stream: "Stream") -> Iterator[None]:
        """The stream starts from the file. The file then gets the prompt, or as much as Ctrl-C left time for."""
        held = engine.load_cache(self._path) if size_of(self._path) else []
        has_forgotten = len(held) > engine.strategy.capacity
        try:
            yield
        except (KeyboardInterrupt, typer.Exit):  # the latter is a closed pipe
            self._update(engine, stream, held)
            raise
        if has_forgotten and not stream.finish().cached_tokens:
            notice("The prompt cache has forgotten tokens, so it serves only a prompt that goes on from its own.")
        self._update(engine, stream, held)

    def _update(self, engine: "Engine", stream: "Stream", held: list[int]) -> None:
        cached, _ = stream.progress
        ids = stream.prompt_ids[:cached]
        if ids != held[:cached]:
            engine.save_cache(self._path, ids)
