"""Picks a back end, and says so when it is not the fastest."""

import logging

import torch

from ..errors import ModelError, UsageError
from .base import AnyBackend
from .reference import TorchBackend

log = logging.getLogger(__name__)


def native_problem() -> str | None:
    try:
        from .native import _core  # noqa: F401
    except ImportError:
        return "the native kernels are not built (install a C++ compiler, then reinstall kvchat)"
    return None


def choose_backend(name: str, device_name: str | None, threads: int) -> AnyBackend:
    device = _device(device_name or "cpu")
    if name == "native" and device.type != "cpu":
        raise UsageError(f"The native back end runs on the CPU, not on {device}. Drop --device or --backend.")
    if name != "torch" and device.type == "cpu":
        if (problem := native_problem()) is None:
            from .native.backend import NativeBackend

            return NativeBackend(threads)
        if name == "native":
            raise ModelError(f"Cannot use --backend native: {problem}.")
        log.warning("Running on the slower torch back end: %s.", problem)
    return TorchBackend(device, threads)


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"Unknown device {name!r}. Name one as torch does: cpu, cuda, cuda:1, mps.") from None
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:120]
        raise ModelError(f"The device {name} is not usable ({reason}). Try --device cpu.") from error
    return device
