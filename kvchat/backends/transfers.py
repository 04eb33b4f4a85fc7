"""Copies between the host and a GPU that make neither wait for the other's unrelated work."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def upload(tensor: "Tensor", device: "torch.device") -> "Tensor":
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """Starts at once. Waiting for it does not wait for work that was queued later."""

    def __init__(self, tensor: "Tensor") -> None:
        import torch

        self._arrived = None
        self._on_host = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)  # torch then pins the copy
        if tensor.is_cuda:
            self._arrived = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> "Tensor":
        if self._arrived:
            self._arrived.synchronize()
        return self._on_host
