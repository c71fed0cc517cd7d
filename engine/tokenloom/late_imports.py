"""Leaves a quarter of PyTorch's import for later, so that a command on a CPU starts sooner.

That part is mostly rules for tensors with no data, which only PyTorch's compiler needs. But `torch.Generator`
can't be called without it either. So whatever leaves the CPU's usual path calls `finish_importing_torch`.
"""

import sys
from importlib import import_module
from types import ModuleType

PART = "torch._meta_registrations"


class StandIn(ModuleType):
    """It makes way for the real module as soon as anything in it is asked for."""

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("__"):  # such as __file__, which `inspect` asks every module for
            raise AttributeError(attribute)
        return getattr(finish_importing_torch(), attribute)


def put_off_part_of_torch() -> None:
    sys.modules.setdefault(PART, StandIn(PART))


def finish_importing_torch() -> ModuleType:
    if isinstance(sys.modules.get(PART), StandIn):
        del sys.modules[PART]
    return import_module(PART)
