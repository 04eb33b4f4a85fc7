"""The model flags that --resume brings back."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kvchat import Transcript
from kvchat.cli.flags import ModelFlags, strategy_names
from kvchat.cli.output import notice
from kvchat.internals import model_name


def recall(
    transcript: Transcript, flags: ModelFlags, strategy: str, is_given: Callable[[str], bool]
) -> tuple[ModelFlags, str]:
    """What the conversation was last held with, wherever no flag or variable says otherwise."""
    stored = {name: value for name, value in transcript.model_settings.items() if not is_given(name)}
    template_flags = stored.pop("template_flags", "")
    if transcript.model and not is_given("model"):
        flags = replace(flags, model=transcript.model)
    if model_name(flags.model) == transcript.model:
        flags = _with_template_flags(flags, template_flags)
    else:  # another model has other limits, and another template
        stored.pop("context", None)
        if template_flags and not _template_flags(flags):
            notice(f"This conversation was held with {template_flags}, which is not applied to another model.")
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
    words = ["--chat-template", str(flags.chat_template.absolute())] if flags.chat_template else []
    for setting in flags.template_var or ():
        words += ["--template-var", setting]
    return shlex.join(words)


def _with_template_flags(flags: ModelFlags, stored: str) -> ModelFlags:
    """Brings back the variables, which belong to the stored template. A saved chat may not have a file read."""
    try:
        words = shlex.split(stored)
    except ValueError as error:
        notice(f"The saved template flags are damaged ({error}), and are not applied.")
        return flags
    pairs = list(zip(words[::2], words[1::2]))
    template = dict(pairs).get("--chat-template")
    if template and not flags.chat_template:
        notice(
            f"This conversation was held with the template {template}, and a saved chat may not have a file read. "
            "The model's own takes over. If you trust that file, name it with --chat-template."
        )
    if template != (flags.chat_template and str(flags.chat_template.absolute())):
        return flags
    variables = [value for flag, value in pairs if flag == "--template-var"] + (flags.template_var or [])
    latest = {setting.partition("=")[0]: setting for setting in variables}
    return replace(flags, template_var=list(latest.values()))


def as_flags(settings: Mapping[str, Any]) -> str:
    flags = []
    for name, value in settings.items():
        flags.append(value if name == "template_flags" else f"--{name.replace('_', '-')} {value}")
    return " ".join(flags)
