"""kvchat.load(): checks all that can be checked, then loads the weights."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvchat.backends.base import AnyBackend
from kvchat.backends.choose import choose_backend
from kvchat.cache import sizing
from kvchat.cache.disk import DiskCache
from kvchat.cache.registry import parse_strategy
from kvchat.cache.strategy import Strategy
from kvchat.core.budgets import kv_budget
from kvchat.core.errors import ModelError, UsageError, concerning
from kvchat.core.naming import naming
from kvchat.diagnostics.guard import guard
from kvchat.generation.scheduler import Scheduler
from kvchat.models.load_weights import load_llama
from kvchat.models.shard import Shard, cache_parts, why_unsplittable
from kvchat.system.machine import usable_cores
from kvchat.text.prompts import Prompter
from kvchat_weights import Checkpoint, CheckpointError, Config, open_checkpoint

from .catalogue import report_stand_in
from .drafters import load_draft_model, make_drafter
from .engine import Engine
from .frontend import Frontend
from .settings import DEFAULT_MODEL, Settings, model_name

log = logging.getLogger(__name__)


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    strategy: str | Strategy = "paged",
    backend: str = "auto",
    device: str | None = None,
    quantize: str = "none",
    kv_dtype: str = "auto",
    context: int | None = None,
    max_batch: int | None = None,
    threads: int | None = None,
    draft: str = "auto",
    disk_cache: bool = False,
    chat_template: str | None = None,
    template_variables: Mapping[str, Any] | None = None,
) -> Engine:
    """Loads a checkpoint from a folder, a hub id, or a part of a downloaded model's id.

    The arguments mean what the command line's flags do.
    """
    return load_engine(Settings(**locals()))


def load_engine(settings: Settings) -> Engine:
    """In a single process, or on rank 0."""
    started = time.perf_counter()
    chosen = parse_strategy(settings.strategy)
    caches = [(chosen, settings.kv_dtype), *settings.beside]
    for each, _ in caches:
        each.refuse_if_split(bool(settings.parallel))
    has_disk_cache = settings.disk_cache and kv_budget() > 0
    backend = backend_for(settings)
    draft_model = None

    def size(config: Config, room: float) -> sizing.Size:
        wish = sizing.Wish(settings.context, settings.max_batch, settings.kv_dtype)
        return sizing.choose_size(chosen, config, backend, wish, room, draft_model.config if draft_model else None)

    def fit(config: Config, stored_bytes: float, is_quantized: bool = False) -> sizing.Size:
        """Refuses what cannot fit, before any weight is downloaded or loaded."""
        backend.suit(config, is_exact=settings.quantize == "none" and stored_bytes >= 2 and not is_quantized)
        context = sizing.choose_context(config, settings.context)
        for each, kv_dtype in caches:
            sizing.footprint(each, config, backend, context, kv_dtype)
        shard = shard_for(config, settings)
        room = sizing.room_beside_weights(shard.config, backend, settings.quantize, stored_bytes, is_quantized)
        return size(config, room * cache_parts(shard, settings.parallel, settings.place.ranks))

    with as_model_errors():
        checkpoint = open_checkpoint(os.fspath(settings.model), approve=fit)
        context = sizing.choose_context(checkpoint.config, settings.context)
        checkpoint = checkpoint.at_context(context)
        config = checkpoint.config
        _tell_choices(checkpoint, settings)
        shard = shard_for(config, settings)
        prompter = Prompter(
            checkpoint, context, settings.chat_template, settings.template_variables, settings.expects_raw
        )
        draft_model = load_draft_model(settings, prompter.tokenizer, backend)
        fitting = fit(config, checkpoint.tensors.item_bytes, checkpoint.is_quantized)
        guard(backend, shard.config, settings.kv_dtype)
        if settings.parallel:
            from kvchat.parallel.roles import lead

            split = lead(settings.parallel, checkpoint, backend, settings.quantize, shard)
            strategy = chosen.attach(split, *size(config, split.room_for_cache()))
            log.warning("%s", split.describe())
        else:
            model = load_llama(checkpoint, backend, settings.quantize, maps_panels=settings.maps_panels)
            strategy = chosen.attach(model, *fitting)
    if has_disk_cache:
        cache = strategy.cache_manager
        cache.disk = DiskCache(cache.placements, checkpoint, settings.writes_disk_cache)
    scheduler = Scheduler(strategy, make_drafter(settings, draft_model, strategy))
    return Engine(Frontend(prompter, scheduler, model_name(settings.model), time.perf_counter() - started))


def _tell_choices(checkpoint: Checkpoint, settings: Settings) -> None:
    """Gives a notice for each choice that was made on the user's behalf."""
    report_stand_in(checkpoint)
    if checkpoint.file:
        is_named = checkpoint.name.endswith(checkpoint.file.name) or ":" in checkpoint.name
        if not is_named:
            log.warning("Using %s.", checkpoint.file.name)
    if checkpoint.is_quantized and settings.quantize != "none":
        log.warning("This file is quantised already, so it is not rounded again to %s.", settings.quantize)
    if checkpoint.config.rope.is_long:
        log.warning(
            "A context beyond %d gives every text this model's long RoPE factors. Shorter texts do better without.",
            checkpoint.config.rope.trained,
        )


def backend_for(settings: Settings) -> AnyBackend:
    place = settings.place
    threads = settings.threads or max(usable_cores() // place.local_ranks, 1)
    local_rank = place.local_rank if settings.parallel else None
    backend = choose_backend(settings.backend, settings.device, threads, local_rank)
    backend.ranks_on_host = place.local_ranks
    return backend


def shard_for(config: Config, settings: Settings) -> Shard:
    if settings.parallel and (kind := why_unsplittable(config)):
        raise UsageError(naming("{} cannot be split over ranks. Drop {parallel}.", kind))
    if settings.parallel == "tensor":
        return Shard(config, settings.place.rank, settings.place.ranks)
    return Shard(config)


@contextmanager
def as_model_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        with concerning("model"):
            raise ModelError(str(error)) from error
