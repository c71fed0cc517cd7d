"""Chooses the format that each of a model's matrices is kept in. The loader and the sizing both follow it."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenloom_kernels.formats import FLOAT, INT8, WeightFormat
from tokenloom_weights.spec import ModelSpec, Part, Weights

Formats = Mapping[str, Sequence[Part]]  # by the name of a matrix

QUANTIZE = {"none": FLOAT, "int8": INT8}  # what each value of the option asks for
OUTLIER = 4  # times a norm's median gain


def choose_formats(weights: Weights, quantize: str = "none") -> Formats:
    """What a file has rounded already stays as it is, whatever `quantize` says."""
    spec, wanted = weights.spec, QUANTIZE[quantize]
    # A table whose rows are only looked up costs no time, so it keeps its precision.
    matrices = {name: sum(module.outputs) for name, module in spec.modules().items() if module.inputs}
    formats = {name: wanted if name.startswith("layers.") else FLOAT for name in matrices}
    # Outliers in the head's input multiply its rounding errors straight into the logits, as in GPT-2.
    if wanted is not FLOAT and not has_outliers(weights.read("final_norm.weight")):
        formats["embed" if spec.tied_head else "head"] = wanted
    return {
        name: weights.rounded_parts(name)
        or [Part(formats[name], outputs, partial(weights.read, f"{name}.weight"))]
        for name, outputs in matrices.items()
    }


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
