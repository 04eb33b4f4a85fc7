"""Checking the kernels, looking for plugins and building the commands are most of a tiny model's start."""

import functools
import sys

import typer.main

from kvchat.backends.native import _core
from kvchat.cache import registry


def do_each_only_once():
    scan = registry.entry_points
    scan_once = functools.cache(lambda path, group: scan(group=group))
    registry.entry_points = lambda group: scan_once(tuple(sys.path), group)
    _core.find_difference = functools.cache(_core.find_difference)
    typer.main.get_command = functools.cache(typer.main.get_command)
