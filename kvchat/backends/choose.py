"""Picks a back end, and says so when it is not the fastest."""

import logging
from pathlib import Path

import torch

from kvchat.core.errors import ModelError, UsageError

from .base import AnyBackend
from .reference import TorchBackend

log = logging.getLogger(__name__)


def native_problem() -> str | None:
    try:
        from .native import _core  # noqa: F401
    except ImportError:
        return "the native kernels are not built (install a C++ compiler, then reinstall kvchat)"
    return None


def cuda_problem() -> str | None:
    if not torch.cuda.is_available():
        return "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA"
    try:
        from .cuda import backend  # noqa: F401
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return None


def choose_backend(name: str, device_name: str | None, threads: int, gpu: int | None = None) -> AnyBackend:
    """`gpu` is the one to use if the name does not say."""
    if name == "cuda" and (problem := cuda_problem()):
        raise ModelError(f"Cannot use `backend='cuda'`: {problem}. See `kvchat doctor`, or drop `backend`.")
    wanted = device_name or ("cuda" if name != "native" and torch.cuda.is_available() else "cpu")
    if wanted == "cuda" and gpu is not None and gpu >= (count := torch.cuda.device_count()) > 0:
        raise UsageError(f"There are more ranks on this node than its {count} GPUs. Lower --nproc-per-node.")
    device = _device(f"cuda:{gpu}" if wanted == "cuda" and gpu is not None else wanted)
    fastest = {"cuda": "cuda", "cpu": "native"}.get(device.type)
    if name not in ("auto", "torch", fastest):
        raise UsageError(f"The {name} back end does not run on {device}. Drop `device` or `backend`.")
    if name == "auto" and not device_name and device.type == "cpu" and Path("/dev/nvidia0").exists():
        log.warning("Running on the CPU although there is an NVIDIA GPU: %s.", cuda_problem())
    precision = _precision(device)
    if name == "torch" or fastest is None:
        return TorchBackend(device, threads, precision)
    if problem := cuda_problem() if fastest == "cuda" else native_problem():
        if name == fastest:
            raise ModelError(f"Cannot use `backend='{name}'`: {problem}.")
        log.warning("Running on the slower torch back end: %s.", problem)
        return TorchBackend(device, threads, precision)
    if fastest == "cuda":
        from .cuda.backend import CudaBackend

        return CudaBackend(device, threads, precision)
    from .native.backend import NativeBackend

    return NativeBackend(threads)


def _precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "f32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "f16"


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"Unknown device {name!r}. Name one as torch does: cpu, cuda, cuda:1, mps.") from None
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise ModelError(f"The device {name} is not usable ({reason}). Try `device='cpu'`.") from error
    return probe.device  # with its index
