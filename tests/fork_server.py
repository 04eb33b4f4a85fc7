"""Each terminal's process is forked from one that has run this, which saves seconds a test."""

import gc
from importlib import import_module

import typer.main

from kvchat.backends.native import variants
from kvchat.cache.registry import registered
from kvchat.cli.app import app
from tests import quick_starts

for name in ("api.loader", "diagnostics.selfcheck", "backends.flex", "cli.chat.editor", "cli.chat.screen"):
    import_module(f"kvchat.{name}")
for name in ("filelock", "psutil", "pydantic.type_adapter", "tokenizers"):
    import_module(name)

quick_starts.do_each_only_once()
typer.main.get_command(app)
registered()
variants.problem(variants.usable()[0])
gc.freeze()
