"""Tells a strategy that is named by its class from a registered one."""


def is_class_path(name: str) -> bool:
    """Whether it is `file.py:Class` or `package.module:Class`. Only a user may name one, never a stored file."""
    return ":" in name
