"""python -m gate.timings MODULE [MODEL], as the gate starts it."""

import sys
from importlib import import_module

import torch

from gate.messages import figure
from gate.timings.clock import GPU

import_module(f"gate.timings.{sys.argv[1]}").main(*sys.argv[2:])
if GPU:  # to hold against what gate/sections.py declares
    figure("most GB held", torch.cuda.max_memory_reserved() / 1e9)
