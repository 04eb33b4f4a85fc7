"""The model flags that --resume brings back."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kvchat import Transcript
from kvchat.api.settings import model_name
from kvchat.cli.flags import ModelFlags, strategy_names
from kvchat.cli.output import notice


def recall(
    transcript: Transcript, flags: ModelFlags, strategy: str, is_given: Callable[[str], bool]
) -> tuple[ModelFlags, str]:
    """What the conversation was last held with, wherever no flag or variable says otherwise."""
    stored = {name: value for name, value in transcript.model_settings.items() if not is_given(name)}
    template_flags = stored.pop("template_flags", "")
    if template_flags and not _template_flags(flags):
        notice(f"This conversation was held with {template_flags}, which --resume does not bring back.")
    if transcript.model and not is_given("model"):
        flags = replace(flags, model=transcript.model)
    if model_name(flags.model) != transcript.model:  # another model has other limits
        stored.pop("context", None)
    if flags.parallel and stored.get("quantize", "none") != "none":
        notice(f"Not resuming with --quantize {stored.pop('quantize')}: every rank must be given that flag.")
    stored_strategy = stored.pop("strategy", strategy)
    if stored_strategy == strategy or is_installed(stored_strategy):
        strategy = stored_strategy
    else:
        notice(
            f"The strategy {stored_strategy} is not installed, and a saved chat may not run a file or module. "
            f"{strategy} takes over. If you trust that code, name it with -s."
        )
    return replace(flags, **stored), strategy


def is_installed(strategy: str) -> bool:
    """A saved chat may name only an installed strategy, because a module or file name would run code."""
    return strategy.partition(":")[0] in strategy_names()


def settings_of(flags: ModelFlags, strategy: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"strategy": strategy, "quantize": flags.quantize, "kv_dtype": flags.kv_dtype}
    if flags.context is not None:
        settings["context"] = flags.context
    if _template_flags(flags):
        settings["template_flags"] = _template_flags(flags)
    return settings


def _template_flags(flags: ModelFlags) -> str:
    words = ["--chat-template", str(flags.chat_template)] if flags.chat_template else []
    for setting in flags.template_var or ():
        words += ["--template-var", setting]
    return shlex.join(words)


def as_flags(settings: Mapping[str, Any]) -> str:
    flags = []
    for name, value in settings.items():
        flags.append(value if name == "template_flags" else f"--{name.replace('_', '-')} {value}")
    return " ".join(flags)
