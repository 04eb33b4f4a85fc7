"""Installs outside the checkout. The dependencies are borrowed from this environment."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def install_and_complete(source, folder, tiny, **environment):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", folder / "site"]
    run(*install, source, env=os.environ | environment)
    # -S skips .pth files, and with them the editable install.
    path = os.pathsep.join([str(folder / "site"), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "kvchat", "complete", "hi", "-m", tiny, "-n", 2, "--json"]
    command += ["-q", "q8"]  # needs the calibration text
    result = run(*command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, stdin=subprocess.DEVNULL)
    return json.loads(result.stdout)["backend"], result.stderr


def test_a_wheel_built_from_the_sdist_runs(tmp_path, tiny):
    # The tests' own install has compiled every variant, and they all come from the same files.
    only_portable = " ".join(f"-Dcan_build_{name}=OFF" for name in ("avx2", "avx_vnni", "avx512", "avx512_vnni"))
    quick_build = {"CMAKE_ARGS": f"{only_portable} -DCMAKE_CXX_FLAGS_RELEASE=-O0"}
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, env=os.environ | quick_build)
    assert install_and_complete(next(tmp_path.glob("*.whl")), tmp_path, tiny)[0] == "native"
    assert not (tmp_path / "site/strategies").exists() and not (tmp_path / "site/weights").exists()


def test_an_install_from_git_without_a_compiler_runs_on_torch_and_says_so(tmp_path, tiny):
    repo = shutil.copytree(ROOT, tmp_path / "repo", ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    for step in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"]):
        run("git", *step, cwd=repo)
    backend, said = install_and_complete(f"git+file://{repo}", tmp_path, tiny, CXX="/no/compiler", CC="/no/compiler")
    assert backend == "torch" and "slower torch back end" in said
