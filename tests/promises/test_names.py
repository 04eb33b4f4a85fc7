"""Programs and plugins that were written against commit 567f409 keep working."""

import json
from pathlib import Path

import pytest

from kvchat.testing import CHECKS
from tests.promises import released_program, surface
from tests.promises.released_plugin import Backwards

RELEASED = Path(__file__).parent / "released"


def test_every_released_name_parameter_and_flag_remains():
    released = json.loads((RELEASED / "surface.json").read_text())
    names, flags = surface.python_names(), surface.flags()
    for name, parts in released.items():
        if name in flags:
            assert set(parts) <= set(flags[name]), name
        else:
            assert [part for part in names[name] if part in parts] == parts, name


def fields(value):
    if isinstance(value, dict):
        return {(key, *path) for key, inner in value.items() for path in fields(inner)}
    if isinstance(value, list):
        return {("[]", *path) for path in fields(value[0] if value else None)}
    return {(type(value).__name__,)}


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("complete", ["complete", "hi", "-n", 2, "--json"]),
        ("batch", ["complete", "--batch", "-", "--samples", 2, "-n", 1]),
        ("compare", ["compare", "-s", "paged", "--prompt-tokens", 4, "-n", 1, "--repeats", 1, "--json"]),
    ],
)
def test_every_released_json_field_remains(cli, name, command):
    released = json.loads((RELEASED / f"{name}.json").read_text())
    assert fields(released) <= fields(cli(*command, stdin='{"id": 1, "prompt": "hi"}').objects[0])


def test_a_released_program_runs(tiny):
    released_program.main(tiny, "paged")


def test_a_released_plugin_generates(tiny):
    released_program.main(tiny, Backwards())


@pytest.mark.parametrize("check", CHECKS)
def test_a_released_plugin_conforms(check):
    check(Backwards())
