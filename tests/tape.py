"""A stand-in for CUDA graph capture, for Triton's interpreter.

Like a graph it keeps each launch with the tensors and numbers that it was given, and replays them
without running the Python around them. Like a capture it fails if the host reads a tensor.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

aten = torch.ops.aten
READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
DEPENDS_ON_DATA = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.index, aten.equal}


class Watch:
    def __init__(self):
        self.calls, self.reads, self.in_kernel = [], [], False


class Functions(TorchFunctionMode):
    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if not self.watch.in_kernel and getattr(function, "__name__", "") in READS:
            self.watch.reads.append(function.__name__)
        return function(*args, **kwargs or {})


class Operators(TorchDispatchMode):
    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not self.watch.in_kernel:
            if operator.overloadpacket in DEPENDS_ON_DATA:
                self.watch.reads.append(str(operator))
            if not operator.is_view and "empty" not in str(operator):
                self.watch.calls.append(lambda: result.copy_(operator(*args, **kwargs or {})))
        return result


@contextmanager
def watching():
    watch, launch = Watch(), InterpretedFunction.run

    def noted(kernel, *args, **kwargs):
        watch.calls.append(lambda: launch(kernel, *args, **kwargs))
        watch.in_kernel = True
        try:
            launch(kernel, *args, **kwargs)
        finally:
            watch.in_kernel = False

    with patch.object(InterpretedFunction, "run", noted), Functions(watch), Operators(watch):
        yield watch


def tape_capture(run):
    with watching() as watch:
        run()
    if watch.reads:
        raise RuntimeError(f"The host read a tensor during capture: {watch.reads}")

    def replay():
        for call in watch.calls:
            call()

    return replay
