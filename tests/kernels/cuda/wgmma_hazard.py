"""Looks in PTX for the pattern that `tokenloom_kernels/cuda/wgmma.py` describes.

As a program, it compiles attention and the int8 product for Hopper with that module's cure taken out, and
prints the names of those in which it then finds the pattern. It needs TRITON_INTERPRET unset.
"""

import json
import re


def registers_in_flight(ptx: str) -> bool:
    """Whether a `wgmma` with its left operand in registers still runs at a branch or after a wait."""
    running = False
    for line in map(str.strip, ptx.splitlines()):
        if line.startswith("wgmma.mma_async"):
            running |= line.count("{") == 2  # the sums are one list of registers, and that operand another
        elif re.match(r"wgmma\.wait_group\S* 0;", line):
            running = False
        elif running and re.match(r"wgmma\.wait_group|(@\S+\s+)?bra\b", line):
            return True
    return running


if __name__ == "__main__":
    import torch
    import triton
    import triton.language as tl
    from absent_gpu import compile_only

    from tokenloom_kernels.cuda import attention, matmul
    from tokenloom_kernels.cuda.backend import CudaKernels
    from tokenloom_kernels.examples import paged_batch
    from tokenloom_kernels.formats import INT8
    from tokenloom_kernels.operands import KVShape

    @triton.jit
    def unfinished(product: tl.tensor) -> tl.tensor:
        return product

    attention.finished = matmul.finished = unfinished
    compiled, kernels = [], CudaKernels(torch.device("meta"), torch.bfloat16)
    compile_only(90, compiled.append)
    x = torch.empty(64, 512, dtype=kernels.dtype, device="meta")
    kv = kernels.new_pool([KVShape(1, 128)], 2).layers[0]
    kernels.attention(x, kv, paged_batch([(64, 64)], 2, device="meta"), 1.0, True, None)
    kernels.linear(x, kernels.pack(x, None, INT8))
    print(json.dumps([kernel.name for kernel in compiled if registers_in_flight(kernel.asm["ptx"])]))
