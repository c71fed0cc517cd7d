"""Chooses the format that each of a model's matrices is kept in. The loader and the sizing both follow it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenloom.model.int4 import DELICATE, choose_int4
from tokenloom_kernels.formats import FLOAT, INT8, WeightFormat
from tokenloom_weights.spec import ModelSpec, Part, Weights

Formats = Mapping[str, Sequence[Part]]  # by the name of a matrix
# For each matrix that is to be rounded, the formats of its outputs.
Wanted = Mapping[str, Sequence[tuple[WeightFormat, range]]]

OUTLIER = 4  # times a norm's median gain


def choose_formats(weights: Weights, quantize: str = "none") -> Formats:
    """What a file has rounded already stays as it is, whatever `quantize` says."""
    wanted, formats = QUANTIZE[quantize](weights), {}
    for name, module in weights.spec.modules().items():
        if module.inputs:
            parts = wanted.get(name, [(FLOAT, range(module.rows))])
            formats[name] = weights.rounded_parts(name) or [
                Part(format, len(rows), partial(read_rows, weights, name, rows)) for format, rows in parts
            ]
    return formats


def read_rows(weights: Weights, matrix: str, rows: range) -> Tensor:
    return weights.read(f"{matrix}.weight")[rows.start : rows.stop]


def choose_int8(weights: Weights) -> Wanted:
    modules = weights.spec.modules()
    # A table whose rows are only looked up costs no time, so it keeps its precision.
    names = [name for name, module in modules.items() if module.inputs and name.startswith("layers.")]
    names = [name for name in names if name.rpartition(".")[2] not in DELICATE]
    # Outliers in the head's input multiply its rounding errors straight into the logits, as in GPT-2.
    if not has_outliers(weights.read("final_norm.weight")):
        names.append("embed" if weights.spec.tied_head else "head")
    return {name: [(INT8, range(modules[name].rows))] for name in names}


# What each value of the option asks for.
QUANTIZE: dict[str, Callable[[Weights], Wanted]] = {
    "none": lambda weights: {},
    "int8": choose_int8,
    "int4": lambda weights: choose_int4(weights.spec),
}


def rounds_anything(weights: Weights, quantize: str) -> bool:
    """Whether the option finds a matrix that the file has not rounded already."""
    return any(not weights.rounded_parts(name) for name in QUANTIZE[quantize](weights))


def has_outliers(gains: Tensor) -> bool:
    return bool(gains.abs().max() > OUTLIER * gains.abs().median())


def formats_in(formats: Formats) -> list[WeightFormat]:
    return list(dict.fromkeys(part.format for parts in formats.values() for part in parts))


def weight_bytes(spec: ModelSpec, formats: Formats, dtype: torch.dtype) -> int:
    """The memory that the matrices take. Norms and biases are too small to count."""
    shapes = spec.tensor_shapes()
    return sum(
        part.format.bytes_for(part.outputs * shapes[f"{name}.weight"][1], dtype)
        for name, parts in formats.items()
        for part in parts
    )


def bytes_read(spec: ModelSpec, formats: Formats, dtype: torch.dtype, tokens: int = 1) -> float:
    """The weights that a step with so many tokens reads: no table that is looked up, and no idle expert."""
    modules = spec.modules()
    return sum(
        share * part.format.bytes_for(part.outputs * (modules[name].inputs or 0), dtype)
        for name, share in spec.shares_read(tokens).items()
        for part in formats[name]
    )
