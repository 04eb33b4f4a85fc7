"""`kvchat doctor`"""

from dataclasses import asdict

import typer

from kvchat.internals import Settings

from .flags import MachineFlags
from .output import explained, write_line


def doctor(machine: MachineFlags) -> None:
    """Show versions and devices, and check the kernels.

    \b
      kvchat doctor
      kvchat doctor --backend torch
    """
    Settings(**asdict(machine))  # checks them

    from kvchat.diagnostics.doctor import examine

    failed = False
    for finding in examine(machine.backend, machine.device, machine.threads):
        write_line(f"{finding.topic:<18} {explained(finding.text)}")
        failed = failed or finding.failed
    if failed:
        raise typer.Exit(1)
