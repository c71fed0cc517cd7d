"""Tells rounding from a fault, by how much the reference itself loses to rounding.

A result is judged in patches of a few neighbouring numbers, each against its own size, so that one wrong tile
or head can't hide among many right ones or beside a larger one. The reference, run in the model's dtype,
errs by some share of a patch. A kernel rounds in other places, and may err by a few times the worst of those.
"""

import torch
from torch import Tensor

PATCH = 64  # enough numbers that a patch is never small by chance
MARGIN = 4  # attention rounds its weights too, and cuBLAS may round each part of a sum that it has split
# The reference sums in fp32, so it can't show what that loses. Tensor cores cut off each partial sum where
# others would round it, which over thousands of inputs comes to a quarter of this.
FP32_ERROR = 1e-4


def patches(numbers: Tensor) -> Tensor:
    """[patches, PATCH]. The last overlaps its neighbour, so that it is as long as the rest."""
    flat = numbers.float().flatten()
    size = min(PATCH, len(flat))
    return torch.cat([flat.unfold(0, size, size), flat[None, -size:]])


def worst_error(found: Tensor, truth: Tensor) -> float:
    """The largest error of any patch, as a share of that patch's size. It is NaN if a number is."""
    sizes = patches(truth).norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return float((patches(found.float() - truth).norm(dim=1) / sizes).max())


def difference(found: Tensor, truth: Tensor, rounding: float) -> str | None:
    """How `found` is wrong, if it is. `rounding` is the worst error that rounding alone was seen to make."""
    if found.shape != truth.shape:
        return f"its shape is {list(found.shape)}, not {list(truth.shape)}"
    if not truth.is_floating_point():
        return None if torch.equal(found, truth) else "it chose other tokens"
    error, allowed = worst_error(found, truth), MARGIN * rounding + FP32_ERROR
    return None if error <= allowed else f"it errs by {error:.2g} where rounding explains {allowed:.2g}"
