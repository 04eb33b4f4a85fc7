"""The groups of flags that several commands share."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvchat import UsageError, internals
from kvchat.core.place import Place
from kvchat.core.strict_json import parse_json
from kvchat.internals import BACKENDS, DEFAULT_MODEL, KV_DTYPES, QUANTIZATIONS, SPLITS, Settings

from .inputs import as_text, read_text
from .output import notice
from .progress import with_loading_progress

if TYPE_CHECKING:
    from kvchat import Engine
    from kvchat.plugin import Strategy


def option(names: str, metavar: str | None, help: str, **more: Any) -> Any:
    return typer.Option(*names.split(), metavar=metavar, help=help, **more)


def choice(names: str, choices: tuple[str, ...], help: str, **more: Any) -> Any:
    return option(names, "|".join(choices), help, autocompletion=lambda: list(choices), **more)


def strategy_names() -> list[str]:
    return list(internals.registered())


def model_names() -> list[str]:
    from kvchat_weights.downloads import downloaded

    return downloaded()


StrategyFlag = Annotated[
    str,
    option(
        "-s --strategy",
        "NAME[:KEY=VALUE,...]",
        "How the KV cache is kept. `kvchat strategies` lists the names; file.py:Class is your own.",
        autocompletion=strategy_names,
        envvar="KVCHAT_STRATEGY",
    ),
]
DraftFlag = Annotated[
    str, option("--draft", "auto|none|lookup|MODEL", "Guess ahead, from the context or with a smaller model.")
]
SystemFlag = Annotated[str | None, option("--system", "TEXT", "The system prompt.")]
JsonFlag = Annotated[bool, option("--json", None, "Print JSON, one object a line.")]
PromptArgument = Annotated[
    str | None, typer.Argument(metavar="PROMPT", help="What to ask. Piped text is put after it.")
]
FileFlag = Annotated[
    list[Path] | None,
    option("-f --file", "PATH", "A file, a folder or a quoted pattern, to go before the question. Repeatable."),
]
InputFirstFlag = Annotated[bool, option("--input-first", None, "Put piped text or a batch's line before the argument.")]
RawFlag = Annotated[bool, option("--raw", None, "Continue the text as it is, without the chat template.")]


@dataclass(frozen=True)
class MachineFlags:
    backend: Annotated[str, choice("--backend", BACKENDS, "What does the arithmetic. auto is the fastest.")] = "auto"
    device: Annotated[str | None, option("--device", "NAME", "As torch names it: cpu, cuda:1.")] = None
    threads: Annotated[
        int | None, option("-t --threads", "N", "Default: the cores that kvchat may use.", envvar="KVCHAT_THREADS")
    ] = None


@dataclass(frozen=True)
class ModelFlags(MachineFlags):
    model: Annotated[
        str,
        option(
            "-m --model",
            "ID|PATH|NAME",
            "A hub id, ID@REVISION, ID:QUANT, a folder, a GGUF file, or a part of a name in `kvchat models`.",
            envvar="KVCHAT_MODEL",
            autocompletion=model_names,
        ),
    ] = DEFAULT_MODEL
    quantize: Annotated[
        str,
        choice(
            "-q --quantize",
            QUANTIZATIONS,
            "Round the weights to 8 or 4 bits, which is faster. none keeps them exact.",
            envvar="KVCHAT_QUANTIZE",
        ),
    ] = "none"
    kv_dtype: Annotated[
        str,
        choice(
            "--kv-dtype",
            KV_DTYPES,
            "The type of cached keys and values. auto is the compute type on CUDA or with exact experts, else f16.",
            envvar="KVCHAT_KV_DTYPE",
        ),
    ] = "auto"
    context: Annotated[
        int | None,
        option(
            "-c --context",
            "N",
            "The most tokens in a prompt and its reply. Default: the model's limit for paged and kvzip, else 8192.",
            envvar="KVCHAT_CONTEXT",
        ),
    ] = None
    max_batch: Annotated[
        int | None,
        option("--max-batch", "N", "Replies that run together. Default: up to 16, where there are several."),
    ] = None
    chat_template: Annotated[Path | None, option("--chat-template", "FILE", "Use this Jinja template.")] = None
    template_var: Annotated[
        list[str] | None, option("--template-var", "NAME=VALUE", "For the template: enable_thinking=false. Repeatable.")
    ] = None
    parallel: Annotated[str | None, choice("--parallel", SPLITS, "Split the model over torchrun's ranks.")] = None

    def loader(self, strategy: "str | Strategy", sequences: int | None = None, **more: Any) -> Callable[[], "Engine"]:
        """Checks the flags now, and loads when called. `sequences` is how many the command needs, if it knows."""
        given: dict[str, Any] = asdict(self) | {"strategy": strategy} | more
        given["max_batch"] = sequences if self.max_batch is None else self.max_batch
        given["template_variables"] = _variables(given.pop("template_var") or [])
        if self.chat_template:
            given["chat_template"] = read_text(self.chat_template)
        settings = Settings(**given)
        if isinstance(strategy, str):
            internals.split_spec(strategy)
        return lambda: with_loading_progress(lambda: internals.load_engine(settings))

    def require_no_template(self, system: str | None) -> None:
        if system is not None or self.chat_template or self.template_var:
            raise UsageError(
                "--raw uses no chat template, so it takes no --system or template flags. Drop one of them."
            )

    def follow_unless_first(self) -> None:
        """On any rank but 0, this never returns: the command itself is rank 0's alone."""
        if self.parallel in SPLITS and Place.from_torchrun().rank:
            settings = {name: value for name, value in asdict(self).items() if "template" not in name}
            internals.follow(Settings(**settings))


def _variables(settings: list[str]) -> dict[str, Any]:
    variables = {}
    for name, value in map(_variable, settings):
        if name in variables:
            notice(f"--template-var {name} is given more than once; the last counts.")
        variables[name] = value
    return variables


def _variable(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals or not name.isidentifier():
        raise UsageError(f"--template-var takes NAME=VALUE, not {setting!r}.")
    text = as_text(text, "--template-var")
    try:
        return name, parse_json(text.lower() if text in ("True", "False") else text)
    except json.JSONDecodeError:
        return name, text
