"""How much context and how many sequences fit in memory."""

from kvchat.backends.base import AnyBackend, CacheShape
from kvchat.core.errors import ModelError, UsageError
from kvchat.models.quantization.model import quantized_bytes
from kvchat.system.machine import WORKING_MEMORY, format_bytes
from kvchat_weights import Config
from kvchat_weights.tensors import parameter_count

from .strategy import Strategy

DEFAULT_CONTEXT = 8192
DEFAULT_BATCH = 16


def choose_context(config: Config, context: int | None) -> int:
    if context and context > config.max_context:
        raise UsageError(f"A context of {context} exceeds this model's limit of {config.max_context}. Lower --context.")
    return context or min(config.max_context, DEFAULT_CONTEXT)


def room_beside_weights(config: Config, backend: AnyBackend, stored_bytes: int) -> float:
    def size(quantize: str) -> float:
        count = parameter_count(config)
        stored = stored_bytes if quantize == "none" else quantized_bytes(config, quantize) / count
        return count * backend.bytes_per_weight(stored)

    needed, free = size(backend.quantize), backend.free_memory()
    if needed + WORKING_MEMORY > free:
        fitting = (
            f"-q {q} would need {format_bytes(size(q))}." for q in ("q8", "q4") if size(q) + WORKING_MEMORY < free
        )
        largest = free / size("q4") * parameter_count(config) / 1e9
        raise ModelError(
            f"The weights need {format_bytes(needed)}, but {format_bytes(free)} is free on {backend.device}. "
            + next(fitting, f"Use a model of under {largest:.1f}B with -q q4, or more ranks of --parallel tensor.")
        )
    return free - needed - WORKING_MEMORY


def choose_batch(shape: CacheShape, context: int, max_batch: int | None, room: float) -> int:
    fitting = int(room // (shape.slot_bytes * context))
    if fitting >= (max_batch or 1):
        return max_batch or max(min(DEFAULT_BATCH, fitting * 3 // 4), 1)
    remedy = f"--max-batch {fitting}" if fitting else f"--context {int(room // shape.slot_bytes)} --max-batch 1"
    raise ModelError(
        f"A cache for {max_batch or 1} x {context} tokens needs "
        f"{format_bytes((max_batch or 1) * context * shape.slot_bytes)}, but {format_bytes(room)} is left "
        f"beside the weights. {remedy} would fit."
    )


def require_cache_fits(strategy: Strategy, max_batch: int) -> None:
    """For a second cache like this strategy's, once the weights are loaded."""
    choose_batch(strategy.cache.shape, strategy.context, max_batch, strategy.model.room_for_cache())
