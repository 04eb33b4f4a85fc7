"""The names, parameters, flags and JSON fields that the manual of commit 40673a5 shows are still there."""

import json
from pathlib import Path

import pytest

from kvchat.cli.chat.commands import COMMANDS
from tests.promises import surface

RELEASED = Path(__file__).parent / "released/40673a5"
SURFACE = json.loads((RELEASED / "surface.json").read_text())


def test_every_documented_name_remains_with_its_parameters_in_order():
    for name, parameters in SURFACE["python"].items():
        assert [each for each in surface.parameters(name) if each in parameters] == parameters, name


def test_every_documented_command_and_flag_remains():
    flags = surface.flags()
    for command, documented in SURFACE["flags"].items():
        assert set(documented) <= set(flags[command]), command
    assert set(SURFACE["chat commands"]) <= set(COMMANDS)


def fields(value):
    if isinstance(value, dict):
        return {(key, *path) for key, inner in value.items() for path in fields(inner)}
    if isinstance(value, list):
        return {("[]", *path) for path in fields(value[0] if value else None)}
    return {(type(value).__name__,)}


JSON_COMMANDS = {
    "complete": ["complete", "hi", "-n", 2, "--temp", 0, "--top-logprobs", 1, "--json"],
    "batch": ["complete", "--batch", "-", "--samples", 2, "-n", 1, "--temp", 0],
    "compare": ["compare", "-s", "paged", "--prompt-tokens", 4, "-n", 1, "--repeats", 1, "--json"],
}


@pytest.mark.parametrize("name", JSON_COMMANDS)
def test_every_released_json_field_remains(cli, name):
    released = json.loads((RELEASED / f"{name}.json").read_text())
    assert fields(released) <= fields(cli(*JSON_COMMANDS[name], stdin='{"id": 1, "prompt": "hi"}').objects[0])
