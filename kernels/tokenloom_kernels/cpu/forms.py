"""The one place that looks at the processor: vector width, tile size and product instruction.

One machine uses one form for every batch size, or results would depend on the batch.
"""

import os
import platform
from dataclasses import dataclass

from llvmlite import binding
from numba import config

from tokenloom_kernels.operands import DeviceError

TILE_ROWS = 6


@dataclass(frozen=True, slots=True)
class Form:
    name: str
    lanes: int  # fp32 values in a register
    sums: int  # registers that a tile may fill with running sums
    fused: bool = True  # has a fused multiply-add
    bf16_dot: bool = False  # multiplies pairs of bf16, twice as many a cycle as fp32

    @property
    def strip(self) -> int:
        """Columns in a tile of full height."""
        return self.sums // TILE_ROWS * self.lanes

    @property
    def int8_levels(self) -> int:
        """An activation's largest. Without VNNI, x86 adds two products in 16 bits, so it gets 7 bits."""
        return 63 if "avx2" in FEATURES and not self.vnni else 127

    @property
    def vnni(self) -> bool:
        return {16: "avx512vnni", 8: "avxvnni"}.get(self.lanes) in FEATURES

    def tile_columns(self, rows: int, most: int) -> int:
        """A low tile is made wide, so that enough independent sums are in flight.

        But its weights then take more registers than a strip's do, so it can't have all of the sums.
        """
        columns = most
        while columns > self.strip and rows * columns >= self.sums * self.lanes:
            columns //= 2
        return columns


FORMS = {
    form.name: form
    for form in (
        Form("avx512-bf16", lanes=16, sums=24, bf16_dot=True),
        Form("avx512", lanes=16, sums=24),
        Form("avx2", lanes=8, sums=12),
        Form("neon", lanes=4, sums=24),
        Form("portable", lanes=4, sums=12, fused=False),
    )
}


def target_features() -> frozenset[str]:
    """What Numba compiles for: this processor, unless NUMBA_CPU_FEATURES says otherwise."""
    listed = config.CPU_FEATURES
    if listed is None:
        listed = binding.get_host_cpu_features().flatten()
    return frozenset(feature[1:] for feature in listed.split(",") if feature.startswith("+"))


def choose_form(features: frozenset[str]) -> Form:
    # LLVM can lower any form for any processor, if slowly, which is how the tests run them all.
    if name := os.environ.get("TOKENLOOM_CPU_FORM"):
        if name not in FORMS:
            raise DeviceError(f"TOKENLOOM_CPU_FORM is {name!r}. Unset it, or use one of {', '.join(FORMS)}.")
        return FORMS[name]
    if {"avx512f", "avx512bw"} <= features:
        # Only AMD's cores (they alone have SSE4a) run the pair product as often as a multiply-add.
        return FORMS["avx512-bf16" if {"avx512bf16", "sse4a"} <= features else "avx512"]
    if {"avx2", "fma"} <= features:
        return FORMS["avx2"]
    return FORMS["neon" if platform.machine() in ("arm64", "aarch64") else "portable"]


FEATURES = target_features()
FORM = choose_form(FEATURES)
