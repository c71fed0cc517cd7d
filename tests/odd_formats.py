"""Block formats that combine what the common ones don't, as GGUF's rarer types do."""

from tokenloom_kernels.block_formats import BlockFormat, Plane, counting

UNSORTED_LEVELS = (3, -128, 127, 0, 7, -9, 40, -41, 1, 2, -77, 90, 15, -1, 64, -20)

PLAIN_TABLE = BlockFormat(
    "plain table", levels=UNSORTED_LEVELS, low=Plane(4, 16), group=16, has_minimums=True, unit=0.125
)
NESTED_BYTES = BlockFormat(
    "nested bytes", levels=counting(-128, 256), low=Plane(8, 32), group=16, nested=True, has_minimums=True
)
# It has the most bytes in a tile, and so takes the most shared memory.
PLAIN_BYTES = BlockFormat(
    "plain bytes", levels=counting(-128, 256), low=Plane(8, 32), group=16, has_minimums=True
)

ODD_FORMATS = (PLAIN_TABLE, NESTED_BYTES, PLAIN_BYTES)
