"""The CUDA back end's benchmark, and the sweep of its tuning table. Run them through benchmarks/gpu_check.py."""
