"""docs/inventing.md, followed step by step on the tiny model."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from kvchat.testing import CHECKS, FORGETTING_CHECKS

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/forgetful"
PAGE = (ROOT / "docs/inventing.md").read_text()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that the page has the reader write."""
    for name, source in zip(("forgetful.py", "test_forgetful.py"), re.findall(r"```python\n(.*?)```", PAGE, re.S)):
        assert source == (EXAMPLE / name).read_text()
        (tmp_path / name).write_text(source)
    (tmp_path / "book.txt").write_text(" ".join(f"the weather on day {day} is fine." for day in range(200)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.slow
def test_its_strategies_conform(folder):
    names = runpy.run_path("test_forgetful.py")
    for check in CHECKS + FORGETTING_CHECKS:
        names["test_conformance"](names["ShortKeys"](first_layer=1), check)
    for check in FORGETTING_CHECKS:
        names["test_conformance"](names["Random"](), check)


def test_its_commands_run(folder, cli):
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).replace("\\\n", "")
    commands = [shlex.split(line)[1:] for line in script.splitlines() if line.startswith("kvchat ")]
    assert [command[0] for command in commands] == ["compare", "chat"]
    # The tiny model's context is 1,024.
    measured = cli(*commands[0], "--depth", 700, "-n", 8)
    assert measured.status == 0 and "KL from exact against" in measured.out and "forgetful.py:Random" in measured.out
    chatted = cli(*commands[1], "-n", 2, stdin="the weather is fine " * 150 + "\n/cache")
    assert chatted.status == 0 and "· forgotten" in chatted.err
