"""What load() can be told, checked as far as it can be without torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .errors import UsageError, require_at_least, require_choice

if TYPE_CHECKING:
    from .strategy import Strategy

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BACKENDS = ("auto", "native", "cuda", "torch")
QUANTIZATIONS = ("none", "q8", "q4")
KV_DTYPES = ("auto", "f32", "f16", "bf16", "q8")
SPLITS = ("tensor", "sequence")


@dataclass(frozen=True)
class Place:
    """A process among those that torchrun started, and among those on its own host."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def from_torchrun(cls) -> "Place":
        try:
            return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        except (KeyError, ValueError):
            raise UsageError(
                "--parallel needs ranks to split over. Start it as `torchrun --nproc-per-node 2 -m kvchat ...`."
            ) from None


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
    draft: str = "none"
    chat_template: str | None = None
    template_variables: Mapping[str, Any] | None = None
    parallel: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("backend", BACKENDS), ("quantize", QUANTIZATIONS), ("kv_dtype", KV_DTYPES)):
            require_choice(name.replace("_", "-"), getattr(self, name), choices)
        for name, least in (("context", 2), ("max_batch", 1), ("threads", 1)):
            require_at_least(name.replace("_", "-"), getattr(self, name), least)
        if (self.threads or 0) > 1024:
            raise UsageError(f"threads must be at most 1024; got {self.threads}.")
        if self.chat_template == "":
            raise UsageError("The chat template is empty. Give one with Jinja text in it.")
        if self.parallel is not None:
            require_choice("parallel", self.parallel, SPLITS)
        if self.device and ":" in self.device and self.place.local_ranks > 1:
            raise UsageError("Each rank takes the GPU of its own number. Choose them with CUDA_VISIBLE_DEVICES.")

    @property
    def place(self) -> Place:
        return Place.from_torchrun() if self.parallel else Place()
