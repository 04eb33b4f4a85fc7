"""Lets a kernel start while earlier ones still run, which CUDA calls programmatic dependent launch.

A decode step is a chain of kernels of a few microseconds each, and memory would stand idle at every link. So a kernel
starts early, has its weights fetched into the L2 cache, and only then waits for its inputs.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr) -> None:
    """Every program calls it before it writes anything, or reads what a kernel wrote."""
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch_rows(
    plane: tl.tensor, rows: tl.tensor, start: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Asks for about COUNT elements of each row, from `start`, a cache line at a time."""
    if plane is not None:
        LINE: tl.constexpr = 128 * 8 // plane.dtype.element_ty.primitive_bitwidth
        LINES: tl.constexpr = triton.next_power_of_2(COUNT // LINE + (COUNT < LINE))
        columns = tl.minimum(start + tl.arange(0, LINES) * LINE, WIDTH - 1)
        lines = plane + rows[:, None] * WIDTH + columns[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, is_pure=False, pack=1)
