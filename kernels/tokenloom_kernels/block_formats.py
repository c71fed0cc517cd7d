"""Formats that keep a weight as a code of a few bits, with a scale for each small group. GGUF's are these.

They all follow one formula, so a back end needs one product for them all, and no more than this description:

    weight = scale * levels[code] - minimum

The scale and the minimum belong to a group of 16 or 32 neighbouring inputs. In a nested format a group has
only a small whole number for each, its subscale and its subminimum, and these multiply one scale and one
minimum for the whole block of 256.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tokenloom_kernels.formats import WeightFormat

PLAIN_BLOCK, NESTED_BLOCK = 32, 256  # inputs


class Plane(NamedTuple):
    """Some of each code's bits. Inputs that are `span` apart share a byte, from its low bits up.

    So with 4 bits and a span of 16, byte 0 holds inputs 0 and 16, and byte 16 holds inputs 32 and 48. One
    shift and one mask then give `span` neighbouring codes at once.
    """

    bits: int
    span: int

    def place(self, input: int) -> tuple[int, int]:
        """The byte that holds this input's bits, and by how much they are shifted."""
        run, layer = divmod(input // self.span, 8 // self.bits)
        return run * self.span + input % self.span, layer * self.bits


class Field(NamedTuple):
    dtype: torch.dtype
    length: int  # in one block of one output


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockFormat(WeightFormat):
    bits: float = field(init=False)
    levels: tuple[int, ...]  # what each code stands for; all fit a signed byte
    low: Plane
    high: Plane | None = None  # for codes of 5 or 6 bits
    group: int = 32
    nested: bool = False
    has_minimums: bool = False
    exponents: bool = False  # a scale is a byte e that stands for 2^(e - 127), and not an fp16
    unit: float = 1.0  # a power of two that multiplies every scale, so that the levels can be whole numbers

    def __post_init__(self) -> None:
        size = sum(each.length * each.dtype.itemsize for each in self.fields.values())
        object.__setattr__(self, "bits", 8 * size / self.block)

    @property
    def block(self) -> int:
        """A matrix's inputs are a multiple of this."""
        return NESTED_BLOCK if self.nested else PLAIN_BLOCK

    @property
    def evenly_spaced(self) -> bool:
        """Whether a level is its code plus the first level, so that no table is needed."""
        return self.levels == tuple(range(self.levels[0], self.levels[0] + len(self.levels)))

    @property
    def fields(self) -> dict[str, Field]:
        """What a block consists of."""
        groups = self.block // self.group
        scales = Field(torch.uint8 if self.exponents else torch.float16, 1 if self.nested else groups)
        fields = {
            "low": Field(torch.uint8, self.block * self.low.bits // 8),
            "high": self.high and Field(torch.uint8, self.block * self.high.bits // 8),
            "scales": scales,
            "minimums": scales if self.has_minimums else None,
            "subscales": Field(torch.int8, groups) if self.nested else None,
            "subminimums": Field(torch.int8, groups) if self.nested and self.has_minimums else None,
        }
        return {name: each for name, each in fields.items() if each}


def counting(first: int, count: int) -> tuple[int, ...]:
    return tuple(range(first, first + count))


# Closer together near zero, where most weights are.
UNEVEN_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of a 4-bit float, which has a sign, two bits of exponent and one of fraction.
FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# The planes are those of GGUF's types of the same names, so that loading one moves no bit within a byte.
# The exceptions are Q5_0's fifth bits, and Q8_0's codes, which GGUF stores signed.
Q4_0 = BlockFormat("Q4_0", levels=counting(-8, 16), low=Plane(4, 16))
Q5_0 = BlockFormat("Q5_0", levels=counting(-16, 32), low=Plane(4, 16), high=Plane(1, 4))
Q8_0 = BlockFormat("Q8_0", levels=counting(-128, 256), low=Plane(8, 32))
Q4_K = BlockFormat("Q4_K", levels=counting(0, 16), low=Plane(4, 32), nested=True, has_minimums=True)
Q5_K = BlockFormat(
    "Q5_K", levels=counting(0, 32), low=Plane(4, 32), high=Plane(1, 32), nested=True, has_minimums=True
)
Q6_K = BlockFormat(
    "Q6_K", levels=counting(-32, 64), low=Plane(4, 64), high=Plane(2, 32), group=16, nested=True
)
IQ4_NL = BlockFormat("IQ4_NL", levels=UNEVEN_LEVELS, low=Plane(4, 16))
IQ4_XS = BlockFormat("IQ4_XS", levels=UNEVEN_LEVELS, low=Plane(4, 16), nested=True)
MXFP4 = BlockFormat("MXFP4", levels=FLOAT4_LEVELS, low=Plane(4, 16), exponents=True, unit=0.5)

COMMON_BLOCK_FORMATS = (Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4)
