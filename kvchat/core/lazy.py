"""Names that are imported on first use, so that `kvchat --help` does not wait for them."""

from collections.abc import Callable
from importlib import import_module


def importer(module: str, homes: dict[str, str]) -> Callable[[str], object]:
    """The `__getattr__` of `module`. `homes` has the names that each other module defines."""

    def find(name: str) -> object:
        for home, names in homes.items():
            if name in names.split():
                return getattr(import_module(home), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find
