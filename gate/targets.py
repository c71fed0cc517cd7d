"""The speeds that the CUDA path aims for, as docs/gpu.md lists them. Each is one figure over another."""

from typing import Any, NamedTuple

from gate.sections import hybrid_model, models


class Target(NamedTuple):
    wanted: float  # it is met from this number up
    top: str | float  # a number, or a figure as "section: name"
    bottom: str | float

    def measure(self, figures: dict[str, Any]) -> float | None:
        """None while a figure is missing."""
        top, bottom = (figures.get(x) if isinstance(x, str) else x for x in (self.top, self.bottom))
        return None if top is None or not bottom else top / bottom


def all_targets(rehearse: bool) -> dict[str, Target]:
    _, small, large = models(rehearse)
    decode, bandwidth = f"ours {small}: decode tok/s", "machine: copy GB/s"
    return {
        "1B decode / bandwidth": Target(0.55, f"ours {small}: decode GB/s", bandwidth),
        "8B decode / bandwidth": Target(0.75, f"ours {large}: decode GB/s", bandwidth),
        "8B 4-bit decode / bandwidth": Target(0.65, f"blocks {large}: decode GB/s", bandwidth),
        "1B decode / transformers eager": Target(4, decode, f"peer {small}: eager decode tok/s"),
        "1B decode / transformers compiled": Target(1, decode, f"peer {small}: compiled decode tok/s"),
        "8B prefill / matrix throughput": Target(0.55, f"ours {large}: prefill TFLOP/s", "machine: TFLOP/s"),
        "Attention prefill / fused": Target(0.8, "attention: fused prefill ms", "attention: prefill ms"),
        "Attention decode / bandwidth": Target(0.7, "attention: decode GB/s", bandwidth),
        "24 GB / memory for a long 8B prompt": Target(1, 24, f"ours {large}: peak GB"),
        "24 GB / memory for a long 27B hybrid prompt": Target(
            1, 24, f"hybrid {hybrid_model(rehearse)}: peak GB"
        ),
        "int8 / 16-bit attention decode": Target(1.25, "attention: decode ms", "attention: int8 decode ms"),
        "Kernel time / wall time, 64 requests at 1B": Target(
            0.85, f"busy {small}: kernel ms", f"busy {small}: wall ms"
        ),
        **{
            f"Exact / default, {label} {work}": Target(
                1 / 1.15, f"ours {model}: exact {work} tok/s", f"ours {model}: {work} tok/s"
            )
            for label, model in (("1B", small), ("8B", large))
            for work in ("decode", "batch", "prefill")
        },
    }
