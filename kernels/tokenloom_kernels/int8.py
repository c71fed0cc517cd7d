"""Weights as whole numbers from -127 to 127, with one scale for each GROUP of an output's inputs."""

import torch
from torch import Tensor

GROUP = 64


def in_groups(weight: Tensor) -> Tensor:
    """[outputs, groups, GROUP] fp32, padded with zeros."""
    return torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))


def quantise(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers as int8, and their scales as [outputs, groups, 1] fp32."""
    scales = groups.abs().amax(dim=2, keepdim=True).clamp(min=1e-20) / 127
    return (groups / scales).round().to(torch.int8), scales


def restored(numbers: Tensor, scales: Tensor, inputs: int) -> Tensor:
    return (numbers * scales).flatten(1)[:, :inputs]
