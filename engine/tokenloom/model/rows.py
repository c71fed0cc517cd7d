"""What an MLP may want to know of its tokens, beyond their normalised rows. A dense one wants nothing."""

from typing import NamedTuple

from torch import Tensor

from tokenloom_kernels.operands import PagedBatch


class Rows(NamedTuple):
    stream: Tensor  # [rows, hidden]: the residual stream, before its norm
    batch: PagedBatch
    only_outputs: bool = False  # they are the batch's `output_rows`, and not all of its tokens

    @property
    def real(self) -> Tensor:
        """How many come before the padding, as a number on the device."""
        return self.batch.sizes[2 if self.only_outputs else 0]
