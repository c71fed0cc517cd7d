"""A matrix in a block format, as it passes from a file to a back end, and the weights that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tokenloom_kernels.block_formats import BlockFormat, Plane


@dataclass(frozen=True, slots=True)
class Blocks:
    format: BlockFormat
    fields: Mapping[str, Tensor]  # each of `format.fields` as [outputs, blocks, length], with any strides

    @property
    def shape(self) -> tuple[int, int]:
        outputs, blocks, _ = self.fields["low"].shape
        return outputs, blocks * self.format.block

    def __getitem__(self, outputs: slice | Tensor) -> Self:
        return type(self)(self.format, {name: values[outputs] for name, values in self.fields.items()})

    def codes(self) -> Tensor:
        """[outputs, blocks, block] uint8"""
        format, codes = self.format, from_plane(self.fields["low"], self.format.low)
        return (
            codes | from_plane(self.fields["high"], format.high) << format.low.bits if format.high else codes
        )

    def scales(self) -> Tensor:
        """[outputs, blocks, groups] fp32"""
        scales = self.fields["scales"].float()
        scales = (torch.exp2(scales - 127) if self.format.exponents else scales) * self.format.unit
        return scales * self.fields.get("subscales", 1)

    def minimums(self) -> Tensor:
        """[outputs, blocks, groups] fp32, in a format that has them."""
        return self.fields["minimums"].float() * self.fields.get("subminimums", 1)

    def weights(self) -> Tensor:
        """[outputs, inputs] fp32"""
        format, codes = self.format, self.codes()
        levels = torch.tensor(format.levels, dtype=torch.float32, device=codes.device)[codes.int()]
        weights = levels.unflatten(2, (-1, format.group)) * self.scales()[..., None]
        if format.has_minimums:
            weights -= self.minimums()[..., None]
        return weights.flatten(1)


def stacked(parts: Sequence[Blocks]) -> Blocks:
    """One matrix with the outputs of several that have the same format."""
    format = parts[0].format
    if len(parts) == 1:
        return parts[0]
    return Blocks(format, {name: torch.cat([part.fields[name] for part in parts]) for name in format.fields})


def from_plane(data: Tensor, plane: Plane) -> Tensor:
    """A byte for each input, along the last dimension."""
    runs = data.unflatten(-1, (-1, plane.span))
    layers = [runs >> shift & 2**plane.bits - 1 for shift in range(0, 8, plane.bits)]
    return torch.stack(layers, dim=-2).flatten(-3)


def to_plane(values: Tensor, plane: Plane) -> Tensor:
    """The reverse of `from_plane`."""
    first, *others = values.unflatten(-1, (-1, 8 // plane.bits, plane.span)).unbind(-2)
    for index, layer in enumerate(others, 1):
        first = first | layer << index * plane.bits
    return first.flatten(-2)


def code_fields(codes: Tensor, format: BlockFormat) -> dict[str, Tensor]:
    """The planes that hold these codes, which are [outputs, blocks, block] uint8."""
    if format.high is None:
        return {"low": to_plane(codes, format.low)}
    low, high = codes & 2**format.low.bits - 1, codes >> format.low.bits
    return {"low": to_plane(low, format.low), "high": to_plane(high, format.high)}


def random_blocks(format: BlockFormat, outputs: int, inputs: int, device: torch.device, seed: int) -> Blocks:
    """Every code is as likely as any other, and the scales vary. The weights are of the order of 1."""
    generator, blocks = torch.Generator(device).manual_seed(seed), inputs // format.block

    def drawn(name: str, least: int, most: int) -> Tensor:
        dtype, length = format.fields[name]
        kind = torch.int16 if dtype.is_floating_point else dtype
        shape = (outputs, blocks, length)
        return torch.randint(least, most + 1, shape, generator=generator, device=device, dtype=kind)

    fields: dict[str, Tensor] = {
        name: drawn(name, 0, 255) for name in ("low", "high") if name in format.fields
    }
    step = 2 / (max(format.levels) - min(format.levels)) / format.unit
    if format.exponents:
        fields["scales"] = drawn("scales", 124, 126)
    else:
        fields["scales"] = (drawn("scales", 500, 1500) * (step / 1000 / (32 if format.nested else 1))).half()
    if format.nested:
        fields["subscales"] = drawn("subscales", *((16, 63) if format.has_minimums else (-64, 63)))
    if format.has_minimums:
        fields["minimums"] = (drawn("minimums", 500, 1500) / 1000 / (32 if format.nested else 1)).half()
    if "subminimums" in format.fields:
        fields["subminimums"] = drawn("subminimums", 16, 63)
    return Blocks(format, fields)
