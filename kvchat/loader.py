"""kvchat.load(): checks all that can be checked, then loads the weights."""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .errors import ModelError, UsageError, require_at_least, require_choice
from .machine import usable_cores
from .registry import entry_named, parse_strategy
from .settings import BACKENDS, DEFAULT_MODEL, KV_DTYPES, QUANTIZATIONS

if TYPE_CHECKING:
    from .engine import Engine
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
        length, seats = fit(checkpoint.config, checkpoint.tensors.item_bytes)
        prompter = Prompter(checkpoint, length, chat_template, template_variables)
        guard(computer, checkpoint.config, kv_dtype)
        llama = load_llama(checkpoint, computer)
    except CheckpointError as error:
        raise ModelError(str(error)) from error
    return Engine(prompter, chosen.attach(llama, length, seats, kv_dtype), time.perf_counter() - started)
