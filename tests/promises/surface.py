"""Looks up the names and flags that released/40673a5/surface.json lists."""

import inspect
import pkgutil

import typer

from kvchat.cli.app import app


def parameters(path):
    """Raises if there is no such name. What cannot be called has no parameters."""
    owner, _, name = path.rpartition(".")
    if name in getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", ()):
        return []
    thing = pkgutil.resolve_name(path)
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    return list(inspect.signature(thing).parameters) if callable(thing) and not is_error else []


def flags():
    commands = typer.main.get_command(app).commands
    return {name: sorted(flag for each in command.params for flag in each.opts) for name, command in commands.items()}
