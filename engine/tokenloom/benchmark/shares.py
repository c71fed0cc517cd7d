"""Sets a benchmark's speeds against what the machine can do at best."""

from dataclasses import dataclass

import torch

from tokenloom.devices.choice import choose_device, choose_dtype
from tokenloom.devices.peaks import Peaks, measure_peaks
from tokenloom.model.quantisation import bytes_read, choose_formats
from tokenloom.options import Options
from tokenloom_bench.records import Json
from tokenloom_weights.spec import Weights


@dataclass(frozen=True, slots=True)
class Ceilings:
    peaks: Peaks
    bytes_a_token: int  # that decoding reads: the head and the layers, with only the chosen experts
    flop_a_token: int  # that a prompt takes: a multiplication and an addition for each weight that it meets

    def shares(self, row: Json) -> dict[str, float]:
        """Of memory bandwidth and of arithmetic, for one row of a benchmark's summary."""
        prefill_tok_s = 1000 * row["prompt_tokens"] / row["requests"] / row["ttft_ms_p50"]
        bandwidth, arithmetic = self.peaks
        decoding = f"Decoding, {row['load']}, of {bandwidth / 1e9:.0f} GB/s measured"
        prefill = f"Prefill, {row['load']}, of {arithmetic / 1e9:.0f} GFLOP/s measured"
        return {
            decoding: self.bytes_a_token * row["user_tok_s"] / bandwidth,
            prefill: self.flop_a_token * prefill_tok_s / arithmetic,
        }


def measure_ceilings(weights: Weights, stored: torch.dtype, options: Options) -> Ceilings:
    spec, device, formats = weights.spec, choose_device(options), choose_formats(weights, options.quantize)
    read = bytes_read(spec, formats, choose_dtype(options, device, stored))
    multiplied = spec.weights_read() - spec.vocab_size * spec.hidden_size  # a prompt passes the head by
    return Ceilings(measure_peaks(device, options.threads), round(read), round(2 * multiplied))
