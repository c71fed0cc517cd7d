"""The CUDA back end: Triton kernels, one job a file. `backend.CudaKernels` is the way in.

Triton decides whether to compile or to interpret a kernel when it is defined, so TRITON_INTERPRET
must be set before these modules are imported.
"""
