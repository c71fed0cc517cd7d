"""Shows one row of a rounded matrix: its codes and scales, what they stand for, and what they were."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from tokenloom.core.view import EngineView
from tokenloom.errors import RequestError
from tokenloom.protocols.wire import Json
from tokenloom_kernels.block_formats import Q4_0, BlockFormat
from tokenloom_kernels.block_rounding import rounded
from tokenloom_kernels.blocks import Blocks
from tokenloom_kernels.operands import Matrix
from tokenloom_weights.spec import Part


class RoundedPart(NamedTuple):
    name: str
    format: BlockFormat
    stored: Part  # as the model's file has it
    packed: Matrix  # as the engine has it


def rounded_parts(view: EngineView) -> Iterator[RoundedPart]:
    """Those of the layers' matrices that are in a block format."""
    for name, parts in view.formats.items():
        if name.startswith("layers."):
            for stored, packed in zip(parts, view.decoder.matrices[name], strict=True):
                if isinstance(packed.format, BlockFormat):
                    yield RoundedPart(name, packed.format, stored, packed)


def part_json(part: RoundedPart) -> Json:
    _, layer, name = part.name.split(".")
    return {
        "layer": int(layer),
        "name": name,
        "rows": part.stored.outputs,
        "format": part.format.name,
        "bits": part.format.bits,
    }


def row_json(view: EngineView, index: int, row: int) -> Json:
    """The first of its forms is the engine's."""
    parts = list(rounded_parts(view))
    if not 0 <= index < len(parts):
        raise RequestError(f"The model has {len(parts)} rounded matrices. Choose one of those.", "matrix")
    name, format, stored, packed = parts[index]
    if not 0 <= row < stored.outputs:
        raise RequestError(f"This matrix has rows 0 to {stored.outputs - 1:,}. Choose one of those.", "row")
    if view.files_have_changed():
        raise RequestError("The model's files have changed since it was loaded. Start the server again.")
    # Zeros may follow each expert's rows, where the engine has packed them.
    kernels, experts = view.decoder.kernels, view.decoder.spec.modules()[name].experts or 1
    expert, own_row = divmod(row, stored.outputs // experts)
    place = expert * (packed.outputs // experts) + own_row
    in_file, in_engine = stored.read()[row : row + 1], kernels.unpack_rows(packed, place, place + 1)
    if isinstance(in_file, Blocks):
        return {"original": None, "forms": [form_json(in_file, in_engine)]}
    forms = [form_json(rounded(in_file, format, kernels.device), in_engine)]
    if len(format.levels) > len(Q4_0.levels):  # `--quantize int4` had bits to spare for this matrix
        coarser = rounded(in_file, Q4_0, kernels.device)
        forms.append(form_json(coarser, coarser.weights()))
    return {"original": in_file[0].tolist(), "forms": forms}


def form_json(blocks: Blocks, values: Tensor) -> Json:
    format = blocks.format
    return {
        "format": format.name,
        "bits": format.bits,
        "levels": format.levels,
        "values": values[0].tolist(),
        "codes": blocks.codes().flatten().tolist(),
        "scales": blocks.scales().flatten().tolist(),
        "minimums": blocks.minimums().flatten().tolist() if format.has_minimums else None,
    }
