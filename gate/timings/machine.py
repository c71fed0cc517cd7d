"""The card's own ceilings, of which the other timings are given as shares."""

import torch
import triton

from gate.messages import alone, figure
from gate.timings.clock import GPU, device_seconds
from on_triton import DEVICE, HALF
from tokenloom.devices.choice import describe_device


def main() -> None:
    figure("device", f"{describe_device(DEVICE)}, torch {torch.__version__}, triton {triton.__version__}")
    source, target = torch.randint(256, (2, 2**30 if GPU else 2**10), dtype=torch.uint8, device=DEVICE)
    square = torch.randn([8192 if GPU else 16] * 2, dtype=HALF, device=DEVICE)
    with alone():
        figure("copy GB/s", 2 * source.nbytes / device_seconds(lambda: target.copy_(source)) / 1e9)
        figure("TFLOP/s", 2 * len(square) ** 3 / device_seconds(lambda: square @ square.T) / 1e12)
