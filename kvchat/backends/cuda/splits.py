"""Fills a large GPU with a small job. Several programs share one sum, and the last to finish adds up their parts.

It adds them in a fixed order, so the result does not depend on who that is.
"""

import torch
import triton
import triton.language as tl

from .tuning import INTERPRETER, Tuning, tuning_for

MAX_SPLITS = 32


class Gpu:
    """What launches need to know of their device. They must not overlap, since they share its counters."""

    def __init__(self, device: torch.device, tuning: Tuning, multiprocessors: int) -> None:
        self.tuning = tuning
        self.multiprocessors = multiprocessors
        self.arrivals = torch.zeros(4096, dtype=torch.int32, device=device)  # one for each tile of a split launch

    @property
    def overlap(self) -> dict[str, bool]:
        """The arguments of a kernel that calls wait_for_inputs()."""
        return {"OVERLAPS": self.tuning.overlaps, "launch_pdl": self.tuning.overlaps}

    def splits(self, tiles: int, steps: int, programs_per_multiprocessor: int) -> int:
        """A power of two, which leaves each program at least two of its loop's `steps`."""
        if tiles > len(self.arrivals):
            return 1
        wanted = triton.cdiv(programs_per_multiprocessor * self.multiprocessors, tiles)
        most = max(min(wanted, steps // 2, MAX_SPLITS), 1)
        return 1 << (int(most).bit_length() - 1)


def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(device, INTERPRETER, multiprocessors=2)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(device, tuning_for((properties.major, properties.minor)), properties.multi_processor_count)


@triton.jit
def is_last_to_arrive(arrivals: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Call it after storing this program's part. The last sees all parts, and leaves the counter at zero."""
    tl.debug_barrier()  # one thread counts, so the others' stores must be done
    is_last = tl.atomic_add(arrivals, 1, sem="acq_rel") == SPLITS - 1
    tl.store(arrivals, 0, mask=is_last)
    return is_last
