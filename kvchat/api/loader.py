"""kvchat.load(): checks all that can be checked, then loads the weights."""

import copy
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from kvchat.cache.registry import parse_strategy
from kvchat.core.errors import ModelError, UsageError
from kvchat.system.machine import usable_cores

from .settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from kvchat.backends.base import AnyBackend
    from kvchat.cache.strategy import Strategy
    from kvchat.generation.drafting import Drafter
    from kvchat.models.share import Share
    from kvchat.text.prompts import Prompter
    from kvchat_weights import Config

    from .engine import Engine

log = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    strategy: "str | Strategy" = "paged",
    backend: str = "auto",
    device: str | None = None,
    quantize: str = "none",
    kv_dtype: str = "auto",
    context: int | None = None,
    max_batch: int | None = None,
    threads: int | None = None,
    draft: str = "none",
    chat_template: str | None = None,
    template_variables: Mapping[str, Any] | None = None,
) -> "Engine":
    """Loads a checkpoint from a folder or a hub id. The arguments mean what the command line's flags do."""
    return load_engine(Settings(**locals()))


def load_engine(settings: Settings) -> "Engine":
    """In a single process, or on rank 0."""
    started, chosen = time.perf_counter(), parse_strategy(settings.strategy)

    from kvchat.backends.base import cache_shape
    from kvchat.cache import sizing
    from kvchat.diagnostics.selfcheck import guard
    from kvchat.models.load_weights import load_llama
    from kvchat.models.share import cache_parts
    from kvchat.text.prompts import Prompter
    from kvchat_weights import open_checkpoint

    from .engine import Engine

    backend = _backend(settings)

    def seats(config: "Config", room: float) -> int:
        shape, length = cache_shape(config, backend, settings.kv_dtype), sizing.choose_context(config, settings.context)
        return sizing.choose_batch(shape, length, settings.max_batch, room)

    def fit(config: "Config", stored_bytes: int = 2) -> int:
        """Before any weight is loaded."""
        sizing.choose_context(config, settings.context)
        share = _share(config, settings)
        room = sizing.room_beside_weights(share.config, backend, stored_bytes)
        return seats(config, room * cache_parts(share, settings.parallel, settings.place.ranks))

    with _as_model_errors():
        checkpoint = open_checkpoint(os.fspath(settings.model), approve=fit)
        config, share = checkpoint.config, _share(checkpoint.config, settings)
        length = sizing.choose_context(config, settings.context)
        prompter = Prompter(checkpoint, length, settings.chat_template, settings.template_variables)
        drafter = _load_drafter(settings.draft, prompter, backend)
        batch = fit(config, checkpoint.tensors.item_bytes)
        guard(backend, share.config, settings.kv_dtype)
        if settings.parallel:
            from kvchat.parallel.roles import lead

            split = lead(settings.parallel, checkpoint, backend, share)
            strategy = chosen.attach(split, length, seats(config, split.room_for_cache()), settings.kv_dtype)
            log.warning("%s", split.describe())
        else:
            strategy = chosen.attach(load_llama(checkpoint, backend), length, batch, settings.kv_dtype)
    return Engine(prompter, strategy, drafter, time.perf_counter() - started)


def follow(settings: Settings) -> NoReturn:
    """On the other ranks. They wait for rank 0 to find the model, so that a mistake is reported once."""
    from kvchat.cache.sizing import room_beside_weights
    from kvchat.diagnostics.selfcheck import guard
    from kvchat.parallel.group import joined
    from kvchat.parallel.roles import Rank, agreement, require_agreement
    from kvchat_weights import open_checkpoint

    assert settings.parallel
    group = joined()
    model, expected = group.next_order()
    backend = _backend(settings)
    with _as_model_errors():
        # A node may have its copy in another folder. Without -m, a resumed chat chooses the model.
        checkpoint = open_checkpoint(model if settings.model == DEFAULT_MODEL else os.fspath(settings.model))
        require_agreement(agreement(checkpoint, backend, settings.parallel), expected)
        share = _share(checkpoint.config, settings)
        room_beside_weights(share.config, backend, checkpoint.tensors.item_bytes)
        guard(backend, share.config, settings.kv_dtype)
        rank = Rank(group, settings.parallel, checkpoint, backend, share)
    rank.follow()


def _backend(settings: Settings) -> "AnyBackend":
    from kvchat.backends.choose import choose_backend

    place = settings.place
    threads = settings.threads or max(usable_cores() // place.local_ranks, 1)
    backend = choose_backend(
        settings.backend, settings.device, threads, place.local_rank if settings.parallel else None
    )
    backend.quantize, backend.ranks_on_host = settings.quantize, place.local_ranks
    return backend


def _share(config: "Config", settings: Settings) -> "Share":
    from kvchat.models.share import Share

    return Share(config, settings.place.rank, settings.place.ranks) if settings.parallel == "tensor" else Share(config)


@contextmanager
def _as_model_errors() -> Iterator[None]:
    from kvchat_weights import CheckpointError

    try:
        yield
    except CheckpointError as error:
        raise ModelError(str(error)) from error


def _load_drafter(draft: str, target: "Prompter", backend: "AnyBackend") -> "Drafter | None":
    from kvchat.cache.sizing import room_beside_weights
    from kvchat.diagnostics.selfcheck import guard
    from kvchat.generation.drafting import Lookup, ModelDrafter
    from kvchat.models.load_weights import load_llama
    from kvchat.text.tokenizer import load_tokenizer
    from kvchat_weights import open_checkpoint

    if draft in ("none", "lookup"):
        return Lookup() if draft == "lookup" else None
    checkpoint = open_checkpoint(draft, approve=lambda config: room_beside_weights(config, backend, 2))
    ours, theirs = load_tokenizer(checkpoint.folder, checkpoint.config.family).pieces(), target.tokenizer.pieces()
    # Related models may name a few reserved tokens differently, which costs a guess at worst.
    if sum(theirs.get(piece) == number for piece, number in ours.items()) < 0.98 * max(len(ours), len(theirs)):
        raise UsageError(f"{draft} has another tokenizer than the model. Draft with one of its own family, or lookup.")
    room_beside_weights(checkpoint.config, backend, checkpoint.tensors.item_bytes)
    backend = copy.copy(backend)  # shares the threads, but checks kernels for its own head shape
    guard(backend, checkpoint.config, "auto")
    context = min(target.context, checkpoint.config.max_context)
    cache = parse_strategy("paged").attach(load_llama(checkpoint, backend), context)
    return ModelDrafter(cache, target.checkpoint.config.vocab_size)
