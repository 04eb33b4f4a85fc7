import os

# Read when torch is imported. Its threads would otherwise spin while they wait, on a core that another worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when triton is first imported, by anyone
