"""Prints what programs can rely on, as JSON. Run at a release, it gives released/surface.json."""

import dataclasses
import importlib
import inspect
import json

MODULES = ["kvchat", "kvchat.plugin", "kvchat.testing"]
MODULES += [f"kvchat_strategies.{name}" for name in ("paged", "static_masked", "block_mask_sliced")]
MODULES += ["kvchat_weights"]


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def python_names():
    """Each public name and member, with the parameters of those that are functions."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            path = f"{module.__name__}.{name}"
            found[path] = parameters(thing) if inspect.isfunction(thing) else []
            if not inspect.isclass(thing) or not thing.__module__.startswith("kvchat"):
                continue
            own = [vars(base) for base in thing.__mro__ if base.__module__.startswith("kvchat")]
            members = {member for each in own for member in each}
            if dataclasses.is_dataclass(thing):
                members |= {field.name for field in dataclasses.fields(thing)}
            for member in sorted(member for member in members if not member.startswith("_")):
                value = getattr(thing, member, None)
                found[f"{path}.{member}"] = parameters(value) if inspect.isfunction(value) else []
    return found


def flags():
    import typer

    from kvchat.cli.app import app

    commands = typer.main.get_command(app).commands
    return {name: sorted(flag for each in command.params for flag in each.opts) for name, command in commands.items()}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in (python_names() | flags()).items()]
    print("{\n" + ",\n".join(lines) + "\n}")
