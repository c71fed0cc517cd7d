"""Rounds weights to a block format whose levels are evenly spaced about zero.

The plainest scale for a group makes its largest weight the level furthest from zero. A slightly different one
often suits the other 31 better, so several are tried, and the one that leaves the least error is kept.
"""

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.blocks import Blocks, code_fields, stacked

TRIED = (0.0, -0.5, 0.4)  # how many steps beyond the furthest level the largest weight is put
SLAB_WEIGHTS = {"cpu": 2**18, "cuda": 2**24}  # rounded at a time. A CPU's stay in its cache


def rounded(weight: Tensor, format: BlockFormat, device: torch.device) -> Blocks:
    assert format.evenly_spaced and not format.has_minimums
    rows = max(SLAB_WEIGHTS[device.type] // weight.shape[1], 1)
    return stacked([round_slab(slab.to(device).float(), format) for slab in weight.split(rows)])


def round_slab(weight: Tensor, format: BlockFormat) -> Blocks:
    groups = weight.unflatten(1, (-1, format.block // format.group, format.group))
    lowest, highest = format.levels[0], format.levels[-1]
    # With the groups side by side, a sum over each of them adds whole vectors.
    scales = best_scales(groups.flatten(0, 2).T.contiguous(), lowest, highest).view(groups.shape[:3])
    fields: dict[str, Tensor]
    if format.nested:
        block_scales = (scales.abs().amax(dim=2, keepdim=True) / 127).half()
        subscales = (scales * inverse(block_scales.float())).round().clamp(-127, 127)
        fields = {"scales": block_scales, "subscales": subscales.to(torch.int8)}
        scales = subscales * block_scales
    else:
        fields, scales = {"scales": scales.half()}, scales.half().float()
    levels = (groups * inverse(scales)[..., None]).round_().clamp_(lowest, highest)
    codes = levels.sub_(lowest).to(torch.uint8)
    return Blocks(format, fields | code_fields(codes.flatten(2), format))


def inverse(numbers: Tensor) -> Tensor:
    return torch.where(numbers.abs() > 1e-30, 1 / numbers, 0)


def best_scales(groups: Tensor, lowest: int, highest: int) -> Tensor:
    """`groups` is [group size, groups].

    There is one more level below zero than above it, so a scale's sign turns the largest weight that way.
    """
    least, most = groups.amin(dim=0), groups.amax(dim=0)
    per_peak = inverse(torch.where(most > -least, most, least))
    best, best_fit = torch.zeros_like(most), torch.zeros_like(most)
    for beyond in TRIED:
        levels = (groups * (per_peak * (lowest - beyond))).round_().clamp_(lowest, highest)
        # For these levels, least squares gives the scale. The error is the weights' own square less `fit`.
        agreement = (levels * groups).sum(dim=0)
        scales = agreement / levels.square_().sum(dim=0).clamp_(min=1)
        fit = scales * agreement
        best, best_fit = torch.where(fit > best_fit, scales, best), torch.maximum(fit, best_fit)
    return best + 0 * (most - least)  # so that a weight which is not finite stays so
