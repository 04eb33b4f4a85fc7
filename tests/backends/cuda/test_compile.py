import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvchat.backends.cuda import attention, elementwise, prepare, product, recurrent, routing, sampler
from tests.support import exhaustive

MODULES = (attention, elementwise, prepare, product, recurrent, routing, sampler)
KERNELS = {name for module in MODULES for name in vars(module) if name.endswith("_kernel")}
SHARED_KILOBYTES = {75: 64, 80: 163, 86: 99, 90: 227}  # the most that one block can have


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "products"), [(90, "some"), *(exhaustive(each, "all") for each in SHARED_KILOBYTES)]
)
def test_every_kernel_compiles_within_shared_memory(architecture, products):
    model = "SmolLM2-360M" if architecture == 80 else "Llama-3.1-8B"  # sm_86 has the same instructions
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture), products, model]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    binaries = json.loads(run.stdout)
    assert {each["kernel"] for each in binaries} == KERNELS
    assert [
        each for each in binaries if not each["cubin"] or each["shared"] > 1024 * SHARED_KILOBYTES[architecture]
    ] == []
