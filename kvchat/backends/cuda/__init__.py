"""The `cuda` back end: cuBLAS, Triton kernels, flash-attn or FlexAttention, and CUDA graphs.

With TRITON_INTERPRET=1 all of it but the graphs themselves also runs on CPU tensors.
"""
