"""Chooses, for each pass, the fastest path that has passed its self-check."""

from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor

from kvchat.backends.attention import prepare_attention
from kvchat.backends.base import FastPath, Forward
from kvchat.backends.memory import explain_out_of_memory
from kvchat.backends.reference import Inputs, Linear, TorchBackend
from kvchat.backends.torch_cache import Attend, TorchCache
from kvchat.core.errors import UsageError
from kvchat.core.packed import Packed, Weight
from kvchat.core.plan import BlockMaskView, MaskView, PagedView, PartialView, Plan, View

from . import decode
from .flash import PAGE_MULTIPLE, find_flash, flash_accepts, flash_attention
from .graphs import Graphs
from .ops import CudaOps
from .paged_attention import paged_attention

_OP_KERNELS = ("norm", "rotate and store", "gate")
_GRAPHS = {PagedView: "paged graph", MaskView: "masked graph", BlockMaskView: "flex graph"}


class CudaBackend(TorchBackend):
    name = "cuda"
    chunk = 2048

    def __init__(self, device: torch.device, threads: int, precision: str) -> None:
        super().__init__(device, threads, precision, compile_flex=device.type == "cuda")
        self.kv_dtype = precision
        self.expands_weights = False
        self._has_quantized_weights = False  # until then, their kernel needs no self-check
        self.flash = find_flash()
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            self.flash = None
        flash = ("flash-attn",) if self.flash else ()
        self.fast_paths = {
            **{name: FastPath("paged") for name in _OP_KERNELS},
            "quantised product": FastPath("paged", quantize="q4"),
            "paged attention": FastPath("paged:page_size=16"),
            **{name: FastPath(f"paged:page_size={PAGE_MULTIPLE}", kv_dtype=precision) for name in flash},
            "flex attention": FastPath("block-mask-sliced"),
            "paged graph": FastPath("paged", beside=(*_OP_KERNELS, "paged attention", *flash)),
            "masked graph": FastPath("static-masked", beside=_OP_KERNELS),
            "flex graph": FastPath("block-mask-sliced", beside=(*_OP_KERNELS, "flex attention")),
        }

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "Triton's interpreter"
        return f"{name}, in {self.precision}; paged attention by {'flash-attn' if self.flash else 'Triton'}"

    def page_size(self, kv_dtype: str) -> int:
        return PAGE_MULTIPLE if kv_dtype == self.precision and self.flash and self.trusts("flash-attn") else 16

    def pack_matrix(self, parts: list[Weight], bias: Tensor | None, gated: bool) -> Linear:
        self._has_quantized_weights |= any(isinstance(part, Packed) for part in parts)
        return super().pack_matrix(parts, bias, gated)

    def ops(self, inputs: Inputs, cache: TorchCache) -> CudaOps:
        names = (*_OP_KERNELS, "quantised product") if self._has_quantized_weights else _OP_KERNELS
        return CudaOps(inputs, cache, self.dtype, set(filter(self.trusts, names)))

    def attention(self, view: View | PartialView, cache: TorchCache) -> Attend:
        if isinstance(view, PagedView) and (kernel := self._paged_kernel(view.page_size, cache)):
            table = view.table.to(self.device).contiguous()
            lengths = view.lengths.to(self.device)
            return kernel(PagedView(view.page_size, table, lengths, view.counts, view.window))
        if isinstance(view, MaskView | BlockMaskView) and cache.shape.dtype == "q8":
            raise UsageError(
                "On CUDA only the paged kernel reads a q8 cache. Use `strategy='paged'`, or drop `kv_dtype`."
            )
        compiled = isinstance(view, BlockMaskView) and self.compile_flex and self.trusts("flex attention")
        return prepare_attention(view, self.device, compiled)

    def _paged_kernel(self, page_size: int, cache: TorchCache) -> Callable[[PagedView], Attend] | None:
        """For a view whose tensors are on the device. None if only the reference is left."""
        if (flash := self.flash) and flash_accepts(cache, self.dtype, page_size) and self.trusts("flash-attn"):
            return lambda v: (
                lambda q, kv: flash_attention(flash, q, kv, v.table, v.lengths, page_size, v.counts, v.window)
            )

        def with_triton(v: PagedView) -> Attend:
            starts = torch.tensor([0, *accumulate(v.counts)], dtype=torch.int32, device=self.device)
            return lambda q, kv: paged_attention(q, kv, v.table, v.lengths, starts, page_size, max(v.counts), v.window)

        return with_triton if self.trusts("paged attention") else None

    def _stage(self, view: View | PartialView, rows: int, cache: TorchCache) -> decode.Staged | None:
        """None unless this is a decode step that a graph can run."""
        if self.has_collectives or isinstance(view, PartialView):  # no self-check covers NCCL inside a graph
            return None
        counts = [row.mask.seq_lengths[0] for row in view.rows] if isinstance(view, BlockMaskView) else view.counts
        refused = cache.shape.dtype == "q8" and not isinstance(view, PagedView)
        if refused or max(counts) > 1 or not self.trusts(_GRAPHS[type(view)]):
            return None
        if isinstance(view, PagedView):
            kernel = self._paged_kernel(view.page_size, cache)
            return decode.stage_paged(view, rows, kernel) if kernel else None
        slabs = view.slabs if isinstance(view, MaskView) else [row.slab for row in view.rows]
        if len(set(slabs)) < len(slabs):  # two queries either side of a block row
            return None
        if isinstance(view, MaskView):
            return decode.stage_masked(view, rows, cache.slots, self.dtype)
        return (
            decode.stage_block_rows(view, rows, cache.slots, self.compile_flex)
            if self.trusts("flex attention")
            else None
        )

    def capture(self, forward: Forward[Linear, Tensor], cache: TorchCache) -> Callable[[Plan], Tensor]:
        eagerly = super().capture(forward, cache)
        graphs = Graphs(lambda inputs: forward(self.ops(inputs, cache)).float(), cache.nowhere, self.device)

        def run(plan: Plan) -> Tensor:
            # Triton and graphs use the current device, which is a setting of the thread.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                rows = decode.bucket(len(plan.tokens))
                staged = {w: each for w, view in plan.views.items() if (each := self._stage(view, rows, cache))}
                if len(staged) < len(plan.views) or len(plan.outputs) < len(plan.tokens):
                    return eagerly(plan)
                with explain_out_of_memory(f"a decode graph for {rows} sequences", "Lower `context` or `max_batch`."):
                    return graphs.step(plan, rows, staged)

        return run
