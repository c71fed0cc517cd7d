"""What a launch needs to know about the GPU, as plain data, so that one can be planned without a GPU."""

from typing import NamedTuple

import torch

HOPPER = 90


class Chip(NamedTuple):
    capability: int  # 89 for sm_89
    processors: int  # streaming multiprocessors


# The interpreter runs programs one after another, so it gets few processors, yet enough that tiny
# batches are split as real ones are.
STAND_IN = Chip(HOPPER, processors=4)


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return STAND_IN
    properties = torch.cuda.get_device_properties(device)
    return Chip(10 * properties.major + properties.minor, properties.multi_processor_count)
