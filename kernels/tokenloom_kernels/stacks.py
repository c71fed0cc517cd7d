"""Gets experts' weights ready to be packed as one `Stack`, by any back end and in any format."""

from typing import Any

from torch import Tensor

from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.operands import STACK_ALIGNMENT


def aligned(rows: Tensor | Blocks, experts: int) -> Any:
    """The same outputs, with zeros after each expert's up to STACK_ALIGNMENT. Released models need none."""
    if isinstance(rows, Blocks):
        return Blocks(rows.format, {name: aligned(values, experts) for name, values in rows.fields.items()})
    outputs = len(rows) // experts
    if outputs % STACK_ALIGNMENT == 0:
        return rows
    padded = rows.new_zeros(experts, outputs + -outputs % STACK_ALIGNMENT, *rows.shape[1:])
    padded[:, :outputs] = rows.unflatten(0, (experts, outputs))
    return padded.flatten(0, 1)
