"""The `native` back end: C++ kernels for the CPU, in csrc/. They know nothing of Llama or of torch."""
