"""All that a strategy needs. The built-in strategies import nothing else of kvchat."""

from kvchat.cache.drawing import bar
from kvchat.cache.sequence import Sequence, Span, Usage
from kvchat.cache.strategy import SlabStrategy, Strategy
from kvchat.core.errors import UsageError, require_at_least, require_choice
from kvchat.core.plan import BlockMaskView, BlockRow, MaskMod, MaskView, PagedView, View, as_block_lists, evaluate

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
