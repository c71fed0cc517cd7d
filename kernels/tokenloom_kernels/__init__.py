"""The operations of `interface.py`, on three back ends: plain PyTorch, Numba on CPU and Triton on CUDA."""
