"""`kvchat doctor`"""

import platform
from importlib.metadata import PackageNotFoundError, version

import typer

from ..errors import ModelError, require_at_least, require_choice
from ..settings import BACKENDS
from .flags import MachineFlags
from .output import write_line


def doctor(machine: MachineFlags) -> None:
    """Show versions and devices, and check the kernels."""
    require_choice("backend", machine.backend, BACKENDS)
    require_at_least("threads", machine.threads, 1)

    import torch

    from ..backends.choose import choose_backend, native_problem
    from ..machine import available_memory, format_bytes, usable_cores
    from ..registry import registered, strategy_class
    from ..selfcheck import compare_with_reference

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
    line("cuda", ", ".join(gpus) or "torch sees no GPU")
    line("native kernels", native_problem() or "built")
    backend = choose_backend(machine.backend, machine.device, machine.threads or usable_cores())
    why = "the fastest that works here" if machine.backend == "auto" else "as asked"
    line("back end", f"{backend.name} ({why}): {backend.describe()}")

    failed = False
    for name in registered():
        try:
            line(
                name, f"ok: logits within {compare_with_reference(backend, strategy_class(name)()):.0e} of plain torch"
            )
        except (ModelError, TypeError) as error:
            line(name, f"FAILED: {error}")
            failed = True
    if failed:
        raise typer.Exit(1)
