"""All that a strategy needs. The built-in strategies import nothing else of kvchat."""

from .drawing import bar
from .errors import UsageError, require_at_least, require_choice
from .plan import BlockMaskView, BlockRow, MaskMod, MaskView, PagedView, View, as_block_lists, evaluate
from .strategy import Sequence, SlabStrategy, Span, Strategy, Usage

__all__ = [
    "BlockMaskView",
    "BlockRow",
    "MaskMod",
    "MaskView",
    "PagedView",
    "Sequence",
    "SlabStrategy",
    "Span",
    "Strategy",
    "Usage",
    "UsageError",
    "View",
    "as_block_lists",
    "bar",
    "evaluate",
    "require_at_least",
    "require_choice",
]
