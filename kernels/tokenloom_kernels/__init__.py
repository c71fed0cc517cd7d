"""One set of operations and three back ends: plain PyTorch, Numba on CPU and Triton on CUDA."""
