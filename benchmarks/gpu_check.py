"""Runs tests/backends/cuda and the GPU benchmark from a checkout that need not be installed, and without a network.

Needs torch, triton, transformers and pytest:  python3 benchmarks/gpu_check.py [tests|speed|sweep] [more arguments]
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def stand_in_for_an_install(folder: Path) -> dict[str, str]:
    """The environment in which the checkout imports, and its entry points are found."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (info := folder / f"kvchat-{project['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: kvchat\nVersion: {project['version']}\n")
    entries = [f"{name} = {target}" for name, target in project["entry-points"]["kvchat.strategies"].items()]
    (info / "entry_points.txt").write_text("\n".join(["[kvchat.strategies]", *entries]))
    path = [folder, ROOT, ROOT / "strategies", ROOT / "weights", *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "KVCHAT_HOME": str(folder),
        "HF_HUB_OFFLINE": "1",
    }


def main(part: str | None = None, *arguments: str) -> int:
    commands = {
        "tests": ["pytest", "--confcutdir", "tests/backends/cuda", "-o", "testpaths=tests/backends/cuda"],
        "speed": ["benchmarks.gpu", "speed"],
        "sweep": ["benchmarks.gpu", "sweep"],
    }
    if part not in (None, *commands):
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        environment = stand_in_for_an_install(Path(folder))
        statuses = [
            subprocess.run([sys.executable, "-m", *commands[name], *arguments], cwd=ROOT, env=environment).returncode
            for name in ([part] if part else ["tests", "speed"])
        ]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
