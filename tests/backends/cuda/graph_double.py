"""CUDA graphs without a GPU. As on one, a capture computes nothing, and a replay runs no Python of the model."""

import gc
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from kvchat.backends.cuda import graphs

aten = torch.ops.aten
ALLOCATIONS = (aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default)


class GraphDouble(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.launches = cuda, []

    def capture_begin(self, pool, capture_error_mode):
        assert not gc.isenabled() and not self.cuda.capturing and self.cuda.current is not self.cuda.default
        assert self.cuda.pool_streams.setdefault(pool, self.cuda.current) is self.cuda.current
        self.cuda.capturing = self
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.cuda.capturing = None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operation not in (aten._local_scalar_dense.default, aten.lift_fresh.default), "it needs the host"
        if operation._schema.is_mutable:
            self.launches.append(lambda: operation(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = operation(*args, **kwargs)
        given = {each.untyped_storage()._cdata for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        made = [each for each in tree_leaves(result) if each.untyped_storage()._cdata not in given]
        for each in made:
            each.fill_(torch.nan if each.is_floating_point() else 0)
        if made and operation not in ALLOCATIONS:
            self.launches.append(lambda: list(map(torch.Tensor.copy_, made, tree_leaves(operation(*args, **kwargs)))))
        return result

    def replay(self):
        for launch in self.launches:
            launch()


class CudaDouble:
    def __init__(self, monkeypatch):
        self.default = self.current = mock.Mock()
        self.capturing, self.pool_streams = None, {}
        monkeypatch.setattr(graphs, "can_capture", lambda device: True)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: GraphDouble(self))
        monkeypatch.setattr(torch.cuda, "Stream", mock.Mock)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self.stream)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        self.interpret = InterpretedFunction.run

        def run(*arguments, **options):
            if self.capturing:
                self.capturing.launches.append(lambda: self.interpret(*arguments, **options))
            else:
                self.interpret(*arguments, **options)

        monkeypatch.setattr(InterpretedFunction, "run", run)

    def as_kernel(self, attention):
        """Python that reads its tensors, as one launch. Its result has the shape of its first argument."""

        def launch(q, *arguments, **options):
            if not self.capturing:
                return attention(q, *arguments, **options)
            out = torch.empty_like(q)
            self.capturing.launches.append(lambda: out.copy_(attention(q, *arguments, **options)))
            return out

        return launch

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before
