"""Refuses weights that don't fit in memory, and says by how much and in which format they would."""

from collections.abc import Iterator

import torch

from tokenloom.core.sizing import ON_CUDA, gigabytes
from tokenloom.errors import LoadError
from tokenloom.model.int4 import is_finer_in_q4_k_m, pieces_of
from tokenloom.model.quantisation import choose_formats, weight_bytes
from tokenloom_kernels.block_formats import IQ4_NL, IQ4_XS, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0
from tokenloom_weights.gguf_files.rare_types import Q5_1
from tokenloom_weights.spec import ModelSpec, Weights

# For each kind of GGUF file, the type of most of its matrices, and the type that stands in for that where a
# width is no multiple of 256. Files with fewer bits are widened to the last as they load.
GGUF_TYPES = {
    "Q8_0": (Q8_0, Q8_0),
    "Q6_K": (Q6_K, Q8_0),
    "Q5_K_M": (Q5_K, Q5_1),
    "Q4_K_M": (Q4_K, Q5_0),
    "IQ4_XS": (IQ4_XS, IQ4_NL),
}
HEADROOM = 0.95  # of the free memory: a format that took it all would leave none for the KV cache


def gguf_bytes(spec: ModelSpec, kind: str) -> float:
    """About what such a file takes in memory. Its head and hints, and part of a mix, get 6 bits."""
    bits, unrounded = 0.0, spec.weight_count()
    for piece in pieces_of(spec):
        is_mixed = kind.endswith("_M") and is_finer_in_q4_k_m(piece, len(spec.layers))
        is_finer = kind != "Q8_0" and (is_mixed or piece.kind in ("head", "hints"))
        usual, stand_in = GGUF_TYPES["Q6_K" if is_finer else kind]
        bits += piece.weights * (stand_in if piece.inputs % usual.block else usual).bits
        unrounded -= piece.weights
    return bits / 8 + 2 * unrounded


def other_formats(weights: Weights, dtype: torch.dtype) -> Iterator[tuple[str, float]]:
    """Each with its bytes. Options come before other files, and of either the most precise first."""
    spec = weights.spec
    if dtype == torch.float32:
        yield "--dtype bf16", weight_bytes(spec, choose_formats(weights), torch.bfloat16)
    for quantize in ("int8", "int4"):
        yield f"--quantize {quantize}", weight_bytes(spec, choose_formats(weights, quantize), dtype)
    for kind in GGUF_TYPES:
        yield f"a GGUF file in {kind}", gguf_bytes(spec, kind)


def check_weights_fit(target: Weights, dtype: torch.dtype, sizes: list[int], free: int, cuda: bool) -> None:
    """`sizes` has the bytes of the target's weights, and then those of any draft's."""
    if (needed := sum(sizes)) < free:
        return
    draft = needed - sizes[0]
    others = {name: size + draft for name, size in other_formats(target, dtype)}
    if fitting := next((name for name, size in others.items() if size < HEADROOM * free), None):
        size = gigabytes(others[fitting])
        cure = f"With {fitting} they would fit, in about {size}. Or close other programs."
    else:
        size = gigabytes(min(others.values()))
        cure = (
            f"No format would leave room to run it: the smallest takes about {size}. "
            "Choose a smaller model, or close other programs."
        )
    raise LoadError(
        f"The weights need {gigabytes(needed)} of memory, which is {gigabytes(needed - free)} more than the "
        f"{gigabytes(free)} that is free. {cure}"
        + f" The draft's share is {gigabytes(draft)}." * bool(draft)
        + ON_CUDA * cuda
    )
