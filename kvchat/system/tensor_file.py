"""Safetensors files that kvchat writes for itself: atomic, labelled, and checked when they are read."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from kvchat_weights.files import utf8_name

from .storage import replacing

CACHE_LINE = 64


def _checksum(tensors: dict[str, Tensor], labels: dict[str, str]) -> str:
    """Hashes the sum of each 4 kB: this is against damage, not malice, and must keep up with memory."""
    digest = hashlib.sha256(repr(sorted(labels.items())).encode())
    for name, tensor in sorted(tensors.items()):
        data = tensor.flatten().view(torch.uint8).numpy()
        whole = len(data) - len(data) % 4096
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(data[:whole].view(np.uint64).reshape(-1, 512).sum(1).tobytes() + data[whole:].tobytes())
    return digest.hexdigest()


def write_tensors(path: Path, tensors: dict[str, Tensor], labels: dict[str, str]) -> None:
    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, labels | {"checksum": _checksum(tensors, labels)})
        except SafetensorError as error:
            raise OSError(str(error)) from error


def write_mappable(path: Path, tensors: dict[str, Tensor], labels: dict[str, str]) -> None:
    """The data starts on a cache line, for which the header is padded with spaces, as the format allows."""
    content = memoryview(save(tensors, labels | {"checksum": _checksum(tensors, labels)}))
    data_start = 8 + int.from_bytes(content[:8], "little")
    fields = json.loads(bytes(content[8:data_start]))
    header = json.dumps(fields, sort_keys=True).encode()  # the library orders labels anew in each process
    header += b" " * (-(8 + len(header)) % CACHE_LINE)
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines((len(header).to_bytes(8, "little"), header, content[data_start:]))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]] | None:
    """None if the file is missing or damaged."""
    try:
        with utf8_name(path) as name, safe_open(name, "pt") as file:
            labels = dict(file.metadata() or {})
            names = file.keys()
            tensors = {each: file.get_tensor(each) for each in names}
    except (OSError, SafetensorError):
        return None
    return (tensors, labels) if labels.pop("checksum", None) == _checksum(tensors, labels) else None
