"""kvchat.load(): checks all that can be checked, then loads the weights."""

import copy
import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .errors import ModelError, UsageError, require_at_least, require_choice
from .machine import usable_cores
from .registry import entry_named, parse_strategy
from .settings import BACKENDS, DEFAULT_MODEL, KV_DTYPES, QUANTIZATIONS

if TYPE_CHECKING:
    from .backends.base import AnyBackend
    from .drafting import Drafter
    from .engine import Engine
    from .prompts import Prompter
    from .strategy import Strategy


def check_settings(settings: Mapping[str, Any]) -> None:
    """All that can be said of load()'s arguments without importing torch."""
    for name, choices in (("backend", BACKENDS), ("quantize", QUANTIZATIONS), ("kv_dtype", KV_DTYPES)):
        require_choice(name.replace("_", "-"), settings[name], choices)
    for name, least in (("context", 2), ("max_batch", 1), ("threads", 1)):
        require_at_least(name.replace("_", "-"), settings[name], least)
    if (settings["threads"] or 0) > 1024:
        raise UsageError(f"threads must be at most 1024; got {settings['threads']}.")
    if settings["chat_template"] == "":
        raise UsageError("The chat template is empty. Give one with Jinja text in it.")
    if isinstance(settings["strategy"], str):
        entry_named(settings["strategy"].partition(":")[0])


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
    check_settings(locals())
    started, chosen = time.perf_counter(), parse_strategy(strategy)

    from kvchat_weights import CheckpointError, Config, open_checkpoint

    from . import sizing
    from .assemble import load_llama
    from .backends.choose import choose_backend
    from .engine import Engine
    from .prompts import Prompter
    from .selfcheck import guard

    computer = choose_backend(backend, device, threads or usable_cores())
    computer.quantize = quantize

    def fit(config: Config, stored_bytes: int = 2) -> tuple[int, int]:
        length, room = (
            sizing.choose_context(config, context),
            sizing.room_beside_weights(config, computer, stored_bytes),
        )
        return length, sizing.choose_batch(sizing.cache_shape(config, computer, kv_dtype), length, max_batch, room)

    try:
        checkpoint = open_checkpoint(os.fspath(model), approve=fit)
        prompter = Prompter(checkpoint, fit(checkpoint.config)[0], chat_template, template_variables)
        drafter = _load_drafter(draft, prompter, computer)
        length, seats = fit(checkpoint.config, checkpoint.tensors.item_bytes)
        guard(computer, checkpoint.config, kv_dtype)
        llama = load_llama(checkpoint, computer)
    except CheckpointError as error:
        raise ModelError(str(error)) from error
    return Engine(prompter, chosen.attach(llama, length, seats, kv_dtype), drafter, time.perf_counter() - started)


def _load_drafter(draft: str, target: "Prompter", backend: "AnyBackend") -> "Drafter | None":
    from kvchat_weights import open_checkpoint

    from .assemble import load_llama
    from .drafting import Lookup, ModelDrafter
    from .selfcheck import guard
    from .sizing import room_beside_weights
    from .text.tokenizer import load_tokenizer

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
