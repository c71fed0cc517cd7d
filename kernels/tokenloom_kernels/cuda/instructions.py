"""Single instructions of the GPU that Triton has no word for, each with a twin for the interpreter."""

import triton
import triton.language as tl

from tokenloom_kernels.cuda.wgmma import COMPILED


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """A word of four bytes from the eight of `low` and `high`. Byte i is the one that hex digit i names."""
    low, high, choices = tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(choices, tl.int32)
    if COMPILED:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, is_pure=True, pack=1
        )
    else:
        picked = 0
        for byte in tl.static_range(4):
            choice = choices >> 4 * byte
            picked |= (tl.where(choice & 4 == 0, low, high) >> 8 * (choice & 3) & 0xFF) << 8 * byte
    return picked


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c, rounded once. Numbers of 16 bits go two at a time, and subnormal ones keep their value."""
    if not COMPILED:
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32).to(a.dtype)
    elif a.dtype == tl.float32:
        result = tl.fma(a, b, c)
    else:
        NAME: tl.constexpr = "fma.rn.bf16x2" if a.dtype == tl.bfloat16 else "fma.rn.f16x2"
        result = tl.inline_asm_elementwise(
            NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2
        )
    return result
