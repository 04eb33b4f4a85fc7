"""From a folder or a hub id to a checked config and tensors. Knows nothing of kvchat."""

from importlib import import_module
from typing import TYPE_CHECKING

from .files import CheckpointError

if TYPE_CHECKING:
    from .checkpoint import Checkpoint, open_checkpoint
    from .config import Config

__all__ = ["Checkpoint", "CheckpointError", "Config", "open_checkpoint"]

_HOMES = {"Checkpoint": ".checkpoint", "Config": ".config", "open_checkpoint": ".checkpoint"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """These are imported on first use, so that finding a model by its name does not wait for numpy."""
        if name not in _HOMES:
            raise AttributeError(f"module 'kvchat_weights' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)
