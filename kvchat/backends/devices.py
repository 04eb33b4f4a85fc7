"""Asks torch what a device can do."""

import torch

from kvchat.core.errors import ModelError, UsageError
from kvchat.core.naming import naming


def cuda_problem() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA"
    try:
        from .cuda import backend  # noqa: F401
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return None


def choose_device(name: str | None, gpu: int | None) -> torch.device:
    """Without a name, a GPU if there is one. `gpu` is the one to use if the name does not say."""
    wanted = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if wanted != "cuda" or gpu is None:
        return _usable(wanted)
    count = torch.cuda.device_count()
    if gpu >= count > 0:
        raise UsageError(f"There are more ranks on this node than its {count} GPUs. Lower --nproc-per-node.")
    return _usable(f"cuda:{gpu}")


def precision_of(device: torch.device) -> str:
    if device.type != "cuda":
        return "f32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "f16"


def _usable(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"Unknown device {name!r}. Name one as torch does: cpu, cuda, cuda:1, mps.") from None
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise ModelError(naming("The device {} is not usable ({}). Try {device:cpu}.", name, reason)) from error
    return probe.device  # with its index
