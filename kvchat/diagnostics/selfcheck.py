"""Checks a back end's kernels against plain torch on the CPU, on a tiny model.

A fast path runs only once it has passed, on this device, with these versions and the model's own
head shape. One that fails is replaced by the reference, with a notice.
"""

import copy
import hashlib
import json
import logging
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from kvchat import backends
from kvchat.backends.base import AnyBackend
from kvchat.cache.registry import parse_strategy
from kvchat.cache.strategy import Strategy
from kvchat.core.errors import ModelError
from kvchat.system.storage import cache_entries, cache_folder, write_atomically
from kvchat_weights import Config

from .recompute import recompute
from .tiny import POISON, reference_model, tiny_model

log = logging.getLogger(__name__)

TOLERANCES = {"f32": 2e-4, "f16": 0.05, "bf16": 0.4}  # of the tiny model's logits, which reach about 6


def largest_error(
    backend: AnyBackend, strategy: Strategy, kv_dtype: str = "auto", quantize: str = "none", **shape: object
) -> float:
    """In any logit, over a ragged prefill and three steps. Three rows leave one of a graph's four as padding."""
    texts = [[(7 * index + row) % POISON for index in range(length)] for row, length in enumerate((9, 258, 20))]
    model = reference_model(quantize, **shape)
    expected = torch.stack([recompute(model, text, outputs=4) for text in texts])

    attached = strategy.attach(tiny_model(backend, quantize, **shape), 512, len(texts), kv_dtype)
    sequences = [attached.open() for _ in texts]
    passes = [attached.prefill(sequences, [text[:-3] for text in texts])[:, None].cpu()]
    passes += [attached.step(sequences, [[text[index]] for text in texts]).cpu() for index in (-3, -2, -1)]
    return float((torch.cat(passes, dim=1) - expected).abs().max())


def guard(backend: AnyBackend, config: Config, kv_dtype: str) -> None:
    """From now on, the back end checks each fast path when it first needs it."""
    if backend.fast_paths:
        backend.trusts = SelfCheck(backend, config, kv_dtype).passes


class SelfCheck:
    def __init__(self, backend: AnyBackend, config: Config | None, kv_dtype: str, remember: bool = True) -> None:
        self._backend = backend
        self._kv_dtype = kv_dtype
        self._remember = remember
        self._shape: dict[str, int] = {}
        if config:
            self._shape = {"head_dim": config.head_dim, "num_attention_heads": 2 * config.heads // config.kv_heads}
        self._problems: dict[str, str] = {}  # empty for a path that passed
        self._announced: set[str] = set()
        self._path = cache_folder("self-check") / f"{self._fingerprint()}.json"
        if remember:
            with suppress(OSError, ValueError, KeyError, TypeError):
                self._problems = dict(json.loads(self._path.read_text())["problems"])

    def _fingerprint(self) -> str:
        facts = [self._backend.describe(), self._kv_dtype, self._shape, torch.__version__]
        for package in ("triton", "flash-attn"):
            with suppress(PackageNotFoundError):
                facts.append(version(package))
        sources = sorted(Path(backends.__file__).parent.rglob("*.py"))
        return hashlib.sha256(repr(facts).encode() + b"".join(path.read_bytes() for path in sources)).hexdigest()[:32]

    def passes(self, name: str) -> bool:
        problem = self.problem(name)
        if problem and name not in self._announced:
            self._announced.add(name)
            log.warning(
                "Not using the %s kernel, which failed its self-check: %s. `kvchat doctor` checks again.", name, problem
            )
        return not problem

    def problem(self, name: str) -> str:
        if name not in self._problems:
            self._problems[name] = self._try(name)
            if self._remember:
                with suppress(OSError):  # then the next run checks again
                    write_atomically(self._path, json.dumps({"version": 1, "problems": self._problems}).encode())
            try:
                torch.zeros(1, device=self._backend.device).item()
            except RuntimeError as error:
                raise ModelError(
                    f"The {name} kernel crashed the device. Run again, and it will be left out."
                ) from error
        return self._problems[name]

    def forget_earlier(self) -> None:
        for path in cache_entries("self-check"):
            with suppress(OSError):
                path.unlink()

    def _try(self, name: str) -> str:
        path = self._backend.fast_paths[name]

        def error_with(trusted: set[str]) -> float:
            trial = copy.copy(self._backend)
            trial.trusts = trusted.__contains__
            kv_dtype = path.kv_dtype or self._kv_dtype
            return largest_error(trial, parse_strategy(path.strategy), kv_dtype, path.quantize, **self._shape)

        companions = set(filter(self.passes, path.beside))
        try:
            # Rounding alone sets the scale: the reference operations on the same device, in the same types.
            allowed = 3 * error_with(set()) + 1e-3
            error = error_with({name} | companions)
        except Exception as failure:
            if isinstance(failure.__cause__, torch.OutOfMemoryError):
                raise
            return f"{type(failure).__name__}: {' '.join(str(failure).split())[:120]}"
        if error <= allowed:
            return ""
        return f"a logit is off by {error:.2g}"
