"""From a folder or a hub id to a checked config and tensors. Knows nothing of kvchat."""

from .checkpoint import Checkpoint, open_checkpoint
from .config import Config
from .files import CheckpointError

__all__ = ["Checkpoint", "CheckpointError", "Config", "open_checkpoint"]
