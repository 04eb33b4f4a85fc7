"""Picks a back end, and says so when it is not the fastest. The native one is picked without importing torch."""

import ctypes
import logging
import os
import sys
from pathlib import Path

from kvchat.core.errors import ModelError, UsageError
from kvchat.core.naming import argument, naming

from .base import AnyBackend

log = logging.getLogger(__name__)

_GPU_FILES = ("/dev/nvidia0", "/dev/kfd")


def native_problem() -> str | None:
    try:
        from .native import _core  # noqa: F401
    except ImportError:
        return "the native kernels are not built (install a C++ compiler, then reinstall kvchat)"
    return None


def may_have_gpu() -> bool:
    """False only if torch would find none. Its CUDA and ROCm builds need these drivers."""
    if "torch" in sys.modules:  # then asking it is quick
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(Path(device).exists() for device in _GPU_FILES):
        return True
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def choose_backend(name: str, device_name: str | None, threads: int, gpu: int | None = None) -> AnyBackend:
    """`gpu` is the one to use if the name does not say."""
    if name == "native":
        device_name = device_name or "cpu"
    is_on_cpu = device_name in ("cpu", "cpu:0") if device_name else not may_have_gpu()
    if name in ("auto", "native") and is_on_cpu and not native_problem():
        return _native(threads)
    return _choose_with_torch(name, device_name, threads, gpu)


def _native(threads: int) -> AnyBackend:
    from .native.backend import NativeBackend

    return NativeBackend(threads)


def _choose_with_torch(name: str, device_name: str | None, threads: int, gpu: int | None) -> AnyBackend:
    from .devices import choose_device, cuda_problem, precision_of
    from .reference import TorchBackend

    if name == "cuda" and (problem := cuda_problem()):
        raise ModelError(naming("Cannot use {backend:cuda}: {}. See `kvchat doctor`, or drop {backend}.", problem))
    device = choose_device(device_name, gpu)
    fastest = {"cuda": "cuda", "cpu": "native"}.get(device.type)
    if name not in ("auto", "torch", fastest):
        raise UsageError(naming("The {} back end does not run on {}. Drop {device} or {backend}.", name, device))
    if name == "auto" and not device_name and device.type == "cpu" and Path("/dev/nvidia0").exists():
        log.warning("Running on the CPU although there is an NVIDIA GPU: %s.", cuda_problem())
    precision = precision_of(device)
    if name == "torch" or fastest is None:
        return TorchBackend(device, threads, precision)
    if problem := cuda_problem() if fastest == "cuda" else native_problem():
        if name == fastest:
            raise ModelError(naming("Cannot use {}: {}.", argument("backend", name), problem))
        log.warning("Running on the slower torch back end: %s.", problem)
        return TorchBackend(device, threads, precision)
    if fastest == "cuda":
        from .cuda.backend import CudaBackend

        return CudaBackend(device, threads, precision)
    return _native(threads)
