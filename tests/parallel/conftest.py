import itertools
import os
import socket
from contextlib import suppress

import pytest

from tests.support import write_checkpoint

# Each worker has its own, below those that the system hands out: a port that is free now may not be in a second.
_PORTS = itertools.count(20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_PORTS))) as server:
            return server.getsockname()[1]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """Five KV heads, like SmolLM2-360M; biases everywhere; nothing divides by 2 or 3, nor falls on a group of 32."""
    shape = {"num_attention_heads": 10, "num_key_value_heads": 5, "hidden_size": 60, "head_dim": 12, "vocab_size": 323}
    return write_checkpoint(tmp_path_factory.mktemp("uneven"), attention_bias=True, mlp_bias=True, **shape)


@pytest.fixture
def ranks(terminal, uneven):
    """Starts each rank on a terminal of its own, with what torchrun would tell it, but nobody to stop it."""

    def start(count, *arguments, only_last=(), **options):
        shared = {"KVCHAT_MODEL": uneven, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        return [
            terminal(
                *arguments,
                *(only_last if rank == count - 1 else ()),
                environment={name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()},
                columns=200,
                **options,
            )
            for rank in range(count)
        ]

    return start
