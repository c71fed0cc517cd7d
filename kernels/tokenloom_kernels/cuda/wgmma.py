"""`finished`: keeps a kernel clear of a fault in the assembler for Hopper's matrix instruction.

`wgmma` runs in the background, and Triton lets one round's product run on into the next round of a loop.
If its left operand is in registers, ptxas before 13.3 may reuse them while they are still being read, and
the sums come out wrong, as Triton's users have reported. Operands in shared memory are safe.

Triton waits for a product as soon as the loop uses its result for anything but another product. An empty
piece of assembly is such a use, and costs no instruction. `test_compiles.py` looks for the pattern.
"""

import triton
import triton.language as tl

from tokenloom_kernels.cuda.loops import INTERPRETED

COMPILED = tl.constexpr(not INTERPRETED)


@triton.jit
def finished(product: tl.tensor) -> tl.tensor:
    """The same fp32 numbers. Put it round a `tl.dot` whose left operand the loop has computed."""
    if COMPILED:
        product = tl.inline_asm_elementwise("", "=f,0", [product], tl.float32, is_pure=True, pack=1)
    return product
