"""Runs kvchat as a user would, in a process of its own."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KVCHAT = [sys.executable, "-m", "kvchat"]


def smol(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def processor_facts() -> dict[str, str]:
    """Linux's, for the first core."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}


def processor() -> str:
    """Virtual machines often hide the model's name, but not its numbers."""
    facts = processor_facts()
    name = facts.get("model name") or platform.processor() or platform.machine()
    return f"{name} (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else name


@dataclass
class Run:
    objects: list[dict[str, Any]]
    seconds: float
    peak_bytes: int


def run(command: list[object]) -> Run:
    started = time.perf_counter()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{err.read().decode()}")
        objects = [json.loads(line) for line in out if line.startswith(b"{")]
    return Run(objects, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def kvchat(*arguments: object) -> Run:
    return run([*KVCHAT, *arguments, "--json"])


def compare(*arguments: object) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = kvchat("compare", *arguments).objects[0]["results"]
    return results


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
