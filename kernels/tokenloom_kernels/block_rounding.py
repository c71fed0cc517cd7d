"""Rounds weights to a block format whose levels are evenly spaced about zero.

The plainest scale for a group makes its largest weight the level furthest from zero. A slightly different one
often suits the other 31 better, so several are tried, and the one that leaves the least error is kept.
"""

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat
from tokenloom_kernels.blocks import Blocks, code_fields, stacked

TRIED = (0.0, -0.5, 0.4)  # how many steps beyond the furthest level the largest weight is put
SLAB_WEIGHTS = {"cpu": 2**17, "cuda": 2**24}  # rounded at a time. A CPU's stay in its cache


def rounded(weight: Tensor, format: BlockFormat, device: torch.device) -> Blocks:
    assert format.evenly_spaced and not format.has_minimums
    rows = max(SLAB_WEIGHTS[device.type] // weight.shape[1], 1)
    return stacked([round_slab(slab.to(device).float(), format) for slab in weight.split(rows)])


def round_slab(weight: Tensor, format: BlockFormat) -> Blocks:
    groups = weight.unflatten(1, (-1, format.block // format.group, format.group))
    lowest, highest = format.levels[0], format.levels[-1]
    scales = best_scales(groups, lowest, highest)
    if format.nested:
        block_scales = (scales.abs().amax(dim=2, keepdim=True) / 127).half()
        subscales = (scales / block_scales).nan_to_num(0).round().clamp(-127, 127)
        fields, scales = {"scales": block_scales, "subscales": subscales.to(torch.int8)}, subscales * block_scales
    else:
        fields, scales = {"scales": scales.half()}, scales.half().float()
    levels = (groups * inverse(scales)[..., None]).round_().clamp_(lowest, highest)
    return Blocks(format, fields | code_fields(levels.sub_(lowest).to(torch.uint8).flatten(2), format))


def inverse(numbers: Tensor) -> Tensor:
    return torch.where(numbers.abs() > 1e-30, 1 / numbers, 0)


def best_scales(groups: Tensor, lowest: int, highest: int) -> Tensor:
    """There is one more level below zero than above, so a scale's sign turns the largest weight that way."""
    least, most = groups.amin(dim=3), groups.amax(dim=3)
    per_peak = inverse(torch.where(most > -least, most, least))[..., None]
    best, best_fit = torch.zeros_like(most), torch.zeros_like(most)
    for beyond in TRIED:
        levels = (groups * (per_peak * (lowest - beyond))).round_().clamp_(lowest, highest)
        # For these levels, least squares gives the scale. The error is the weights' own square less `fit`.
        agreement = (levels * groups).sum(dim=3)
        scales = agreement / levels.square_().sum(dim=3).clamp_(min=1)
        fit = scales * agreement
        best, best_fit = torch.where(fit > best_fit, scales, best), torch.maximum(fit, best_fit)
    return best
