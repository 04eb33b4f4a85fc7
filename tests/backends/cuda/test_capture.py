"""What a CUDA graph demands of the function that it captures."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvchat import Options
from kvchat.backends import flex
from kvchat.backends.cuda import elementwise, graphs, paged_attention, quantized
from kvchat.backends.cuda.backend import CudaBackend
from kvchat.cache.registry import parse_strategy
from kvchat.diagnostics.tiny import tiny_model
from kvchat.generation.sampling import Sampler
from tests.backends.cuda.support import ON_GPU, cuda_backend

STRATEGIES = ["paged", "static-masked", "block-mask-sliced"]
META = torch.device("meta")


class Trace(TorchDispatchMode):
    """Every operation and launch, with its arguments. A tensor from outside is recorded by its address."""

    def __init__(self):
        super().__init__()
        self.calls, self.devices, self.made = [], set(), {}

    def note(self, name, arguments):
        def described(value):
            if not isinstance(value, torch.Tensor):
                return value
            self.devices.add(value.device)
            storage = value.untyped_storage()
            origin = "made here" if storage._cdata in self.made else storage._cdata
            return origin, value.storage_offset(), value.shape, value.stride()

        self.calls.append((str(name), [described(value) for value in tree_leaves(arguments)]))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.note(operation, (args, kwargs))
        result = operation(*args, **(kwargs or {}))
        given = {each.untyped_storage()._cdata for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        for each in filter(torch.is_tensor, tree_leaves(result)):
            self.devices.add(each.device)
            if each.untyped_storage()._cdata not in given:
                self.made[each.untyped_storage()._cdata] = each
        return result


@pytest.fixture
def traces(monkeypatch):
    """A trace of each captured step. On the meta device nothing can be read back, so a synchronisation raises."""
    traces = []

    def launch(name, grid, *arguments, **options):
        if traces:
            traces[-1].note(name, (grid, arguments))

    for module in (elementwise, paged_attention, quantized):
        for name in [name for name in vars(module) if name.endswith("_kernel")]:
            kernel = mock.MagicMock()
            kernel.__getitem__ = lambda _, grid, name=name: lambda *args, **kw: launch(name, grid, *args, **kw)
            monkeypatch.setattr(module, name, kernel)

    def flex_attention(q, keys, values, block_mask, **options):
        table = [cell.cell_contents for cell in block_mask.mask_mod.__closure__]
        launch("flex", (), q, keys, values, table, [each for each in block_mask.as_tuple() if not callable(each)])
        return torch.empty_like(q)

    def replay(graph, tensors):
        assert [each.shape for each in tensors] == [each.shape for each in graph.buffers]
        traces.append(Trace())
        traces[-1].given = tensors
        with traces[-1]:
            return graph.function()

    monkeypatch.setattr(flex, "flex_attention", flex_attention)
    monkeypatch.setattr(graphs.Graph, "__call__", replay)
    return traces


@pytest.mark.parametrize("quantize", ["none", "q4"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_the_captured_function_stays_on_the_device_and_never_changes(traces, name, quantize):
    backend = CudaBackend(META, 1, "bf16")
    backend.flash = None
    strategy = parse_strategy(name).attach(tiny_model(backend, quantize), 256, 4)
    batch = [strategy.open() for _ in range(4)]
    strategy.prefill(batch, [[1] * 126, [2] * 15, [3] * 3, [4] * 9])
    for rows in ([0, 1, 2], [2, 0, 1], [3, 1, 0, 2], [0, 3, 1]):  # across a page and a block row
        strategy.step([batch[row] for row in rows], [[row + 5] for row in rows])

    assert len(traces) == 4 and any("kernel" in call for call, _ in traces[0].calls)
    for trace in traces:
        assert trace.devices == {META}
        assert not any("lift_fresh" in call or "_local_scalar" in call for call, _ in trace.calls)
        assert trace.calls == traces[0].calls  # so replaying the first step's launches is the same as running
    assert traces[0].given[0][2, 3] == strategy.cache.slots  # the padding row writes to the scratch slot


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2}])
def test_sampling_stays_on_the_device(settings):
    sampler, logits = Sampler(Options(**settings).with_defaults({}), [1, 2]), torch.empty(50, device=META)
    sampler.choose(logits)  # the first call sends the prompt's tokens
    with Trace() as trace:
        assert sampler.choose(logits).shape == (2,)
    assert trace.devices == {META}


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_step_on_a_gpu_does_not_synchronise(name):
    strategy = parse_strategy(name).attach(tiny_model(cuda_backend("f16")), 256)
    sequence, sampler = strategy.open(), Sampler(Options().with_defaults({}), [])
    strategy.step([sequence], [[1]])
    torch.cuda.set_sync_debug_mode("error")
    try:
        choices = [sampler.choose(strategy.step([sequence], [[2]])[0, 0]) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(choices).isfinite().all()
