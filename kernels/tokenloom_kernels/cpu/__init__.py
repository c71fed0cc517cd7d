"""Numba kernels on explicit vectors. A row's result never depends on its batch or on the thread count."""
