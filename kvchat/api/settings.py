"""What load() can be told, checked as far as it can be without a model."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvchat.core.errors import UsageError, require_at_least, require_choice
from kvchat.core.naming import argument, naming
from kvchat.core.place import Place
from kvchat.system.storage import expanded

if TYPE_CHECKING:
    from kvchat.cache.strategy import Strategy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BACKENDS = ("auto", "native", "cuda", "torch")
QUANTIZATIONS = ("none", "q8", "q4")
KV_DTYPES = ("auto", "f32", "f16", "bf16", "q8", "q4")
SPLITS = ("tensor", "sequence")
MAX_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    model: str | os.PathLike[str] = DEFAULT_MODEL
    strategy: "str | Strategy" = "paged"
    backend: str = "auto"
    device: str | None = None
    quantize: str = "none"
    kv_dtype: str = "auto"
    context: int | None = None
    max_batch: int | None = None
    threads: int | None = None
    draft: str = "auto"
    disk_cache: bool = False
    writes_disk_cache: bool = True  # else it is only read
    chat_template: str | None = None
    template_variables: Mapping[str, Any] | None = None
    parallel: str | None = None
    # Strategies and cache types that will be attached later. One that cannot work is refused before the load.
    beside: tuple[tuple["Strategy", str], ...] = ()
    # The command line sets these for a quicker start. They change no result.
    maps_panels: bool = False  # see load_llama()
    expects_raw: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("backend", BACKENDS), ("quantize", QUANTIZATIONS), ("kv_dtype", KV_DTYPES)):
            require_choice(argument(name), getattr(self, name), choices)
        for _, kv_dtype in self.beside:
            require_choice(argument("kv_dtype"), kv_dtype, KV_DTYPES)
        for name, least in (("context", 2), ("max_batch", 1), ("threads", 1)):
            require_at_least(argument(name), getattr(self, name), least)
        if (self.threads or 0) > MAX_THREADS:
            raise UsageError(naming("{threads} must be at most {}; got {}.", MAX_THREADS, self.threads))
        if self.chat_template == "":
            raise UsageError("The chat template is empty. Give one with Jinja text in it.")
        if self.parallel is not None:
            require_choice(argument("parallel"), self.parallel, SPLITS)
        if self.device and ":" in self.device and self.place.local_ranks > 1:
            raise UsageError("Each rank takes the GPU of its own number. Choose them with CUDA_VISIBLE_DEVICES.")

    @property
    def place(self) -> Place:
        return Place.from_torchrun() if self.parallel else Place()


def model_name(model: str | os.PathLike[str]) -> str:
    """A spelling that means the same from any directory."""
    from kvchat_weights import CheckpointError, downloads, hub

    folder = expanded(model)
    if os.path.isdir(folder):  # noqa: PTH112 (Path's own raises for a name that is too long)
        return str(folder.resolve())
    if os.path.isfile(folder):  # noqa: PTH113
        return str(folder.parent.resolve() / folder.name)  # a split model's other parts lie beside a link to it
    with suppress(CheckpointError, OSError):  # loading says what is wrong
        name = downloads.full_id(os.fspath(model))
        found = hub.cached(name)
        # Which of a repository's GGUF files is the default depends on what is downloaded.
        return f"{name}:{found.name}" if found and found.is_file() and ":" not in name else name
    return os.fspath(model)
