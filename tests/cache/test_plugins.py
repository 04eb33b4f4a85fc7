import re
import runpy
import tomllib
from pathlib import Path

import pytest

from kvchat.testing import CHECKS

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/growing"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves on sys.path what pip would."""

    def entry_points(entries):
        (info := tmp_path / "plugin-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
        lines = [f"{name} = {target}" for name, target in entries.items()]
        (info / "entry_points.txt").write_text("\n".join(["[kvchat.strategies]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLE)

    return entry_points


@pytest.fixture
def example(install):
    install(tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["kvchat.strategies"])


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_the_example_conforms(example, check):
    runpy.run_path(EXAMPLE / "test_growing.py")["test_conformance"](check)


def test_the_example_is_short_and_runs_from_the_command_line(example, cli):
    assert sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("*.*") if path.is_file()) < 60
    assert (EXAMPLE / "kvchat_growing.py").read_text() in (ROOT / "docs/plugins.md").read_text()
    assert "growing" in cli("strategies").out
    assert (
        cli("complete", "hi", "-n", 2, "-s", "growing:recent=4", "--json").objects[0]["strategy"] == "growing:recent=4"
    )


@pytest.mark.parametrize("source", ["import no_such_module", "Thing = 3", "raise SystemExit"])
def test_a_broken_plugin_is_named_and_breaks_nothing_else(install, cli, tmp_path, source):
    module = f"broken_{len(source)}"
    (tmp_path / f"{module}.py").write_text(source)
    install({"broken": f"{module}:Thing"})
    for outcome in (cli("strategies"), cli("compare", "--prompt-tokens", 4, "-n", 1)):
        assert outcome.status == 0 and "paged" in outcome.out and f"broken ({module}:Thing)" in outcome.err
    assert cli("complete", "hi", "-n", 1).status == 0
    cli("complete", "hi", "-s", "broken").assert_refused(1, "broken")


@pytest.mark.slow
def test_the_answers_in_the_docs_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/strategies.md").read_text(), re.S)
    assert len(blocks) >= 6
    exec("\n".join(blocks), {})  # they assert what they claim
