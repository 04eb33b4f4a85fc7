import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kvchat.backends.cuda import elementwise, paged_attention, quantized

KERNELS = {name for module in (elementwise, paged_attention, quantized) for name in vars(module) if "_kernel" in name}
# The smallest chips of these generations (sm_86, sm_89) give a block 99 kB; sm_80 and sm_90 give more.
SHARED_MEMORY = 99 * 1024


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_within_shared_memory(architecture):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(architecture)]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    binaries = json.loads(run.stdout)
    assert {each["kernel"] for each in binaries} == KERNELS
    assert [each for each in binaries if not each["cubin"] or each["shared"] > SHARED_MEMORY] == []
