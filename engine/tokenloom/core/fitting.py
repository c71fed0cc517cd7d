"""Refuses weights that don't fit in memory, and says by how much and in which format they would."""

from collections.abc import Iterator

import torch

from tokenloom.core.sizing import ON_CUDA, gigabytes
from tokenloom.errors import LoadError
from tokenloom.model.quantisation import choose_formats, weight_bytes
from tokenloom_weights.spec import Weights

# About what a weight of each takes in memory. Files with fewer bits are widened to the last as they load.
GGUF_BITS = {"Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.8, "Q4_K_M": 5.0, "IQ4_XS": 4.4}
HEADROOM = 0.95  # of the free memory: a format that took it all would leave none for the KV cache


def other_formats(weights: Weights, dtype: torch.dtype) -> Iterator[tuple[str, float]]:
    """Each with its bytes. Options come before other files, and of either the most precise first."""
    spec = weights.spec
    if dtype == torch.float32:
        yield "--dtype bf16", weight_bytes(spec, choose_formats(weights), torch.bfloat16)
    for quantize in ("int8", "int4"):
        yield f"--quantize {quantize}", weight_bytes(spec, choose_formats(weights, quantize), dtype)
    for name, bits in GGUF_BITS.items():
        yield f"a GGUF file in {name}", spec.weight_count() * bits / 8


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
