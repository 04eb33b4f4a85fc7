"""All that a strategy needs. The built-in strategies import nothing else of kvchat."""

from kvchat.backends.cache import CacheGroup, RowFormat
from kvchat.cache.compressing import CompressingStrategy
from kvchat.cache.drawing import bar
from kvchat.cache.forgetting import ForgettingStrategy
from kvchat.cache.held import Held
from kvchat.cache.sequence import Sequence, Span, Usage
from kvchat.cache.strategy import SlabStrategy, Strategy
from kvchat.core.block_mask import MaskMod, NumpyBlockMask, as_block_lists, evaluate, on_tensors
from kvchat.core.errors import UsageError, require_at_least, require_choice
from kvchat.core.plan import BlockMaskView, BlockRow, Candidates, MaskView, PagedView, SelectiveView, View

__all__ = [
    "BlockMaskView",
    "BlockRow",
    "CacheGroup",
    "Candidates",
    "CompressingStrategy",
    "ForgettingStrategy",
    "Held",
    "MaskMod",
    "MaskView",
    "NumpyBlockMask",
    "PagedView",
    "RowFormat",
    "SelectiveView",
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
    "on_tensors",
    "require_at_least",
    "require_choice",
]
