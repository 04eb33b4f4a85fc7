"""`kvchat doctor`"""

import platform
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version

import typer

from kvchat.api.settings import Settings
from kvchat.core.errors import KvchatError

from .flags import MachineFlags
from .output import write_line


def _variant_verdicts() -> dict[str, str]:
    from kvchat.backends.native import _core, variants

    verdicts = {}
    for name, runs_here in _core.variants():
        if not runs_here:
            verdicts[name] = "this processor cannot run them"
        elif problem := variants.problem(name):
            verdicts[name] = f"FAILED, so they are not used: {problem}"
        else:
            verdicts[name] = "ok"
    return verdicts


def doctor(machine: MachineFlags) -> None:
    """Show versions and devices, and check the kernels."""
    Settings(**asdict(machine))  # checks them

    import torch

    from kvchat.backends.choose import choose_backend, cuda_problem, native_problem
    from kvchat.cache.registry import parse_strategy, registered
    from kvchat.diagnostics.selfcheck import TOLERANCES, SelfCheck, largest_error
    from kvchat.system.machine import available_memory, format_bytes, usable_cores

    def line(topic: str, text: str) -> None:
        write_line(f"{topic:<18} {text}")

    line("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("kvchat", "torch", "tokenizers", "safetensors", "triton", "flash-attn"):
        try:
            line(package, version(package))
        except PackageNotFoundError:
            line(package, "not installed")
    line("cpu", f"{usable_cores()} usable cores, {format_bytes(available_memory())} free")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    line("cuda", "; ".join(filter(None, [*gpus, cuda_problem()])))
    line("native kernels", native_problem() or "built")
    verdicts = {} if native_problem() else _variant_verdicts()
    for name, verdict in verdicts.items():
        line(f"  {name}", verdict)
    backend = choose_backend(machine.backend, machine.device, machine.threads or usable_cores())
    why = "the fastest that works here" if machine.backend == "auto" else "as asked"
    line("back end", f"{backend.name} ({why}): {backend.describe()}")

    checks = SelfCheck(backend, config=None, kv_dtype="auto", remember=False)
    backend.trusts = checks.passes
    for name in backend.fast_paths:
        line(name, f"FAILED, so the reference runs instead: {problem}" if (problem := checks.problem(name)) else "ok")
    if backend.fast_paths:
        checks.forget_earlier()
    failed = any(map(checks.problem, backend.fast_paths))
    failed |= any(verdict.startswith("FAILED") for verdict in verdicts.values())
    for name in registered():
        try:
            error = largest_error(backend, parse_strategy(name))
            passed = error <= TOLERANCES[backend.kv_dtype]
            line(name, f"{'ok:' if passed else 'FAILED:'} logits within {error:.0e} of plain torch")
        except KvchatError as refusal:
            passed = False
            line(name, f"FAILED: {refusal}")
        failed = failed or not passed
    if failed:
        raise typer.Exit(1)
