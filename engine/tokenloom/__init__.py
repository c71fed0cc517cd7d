"""A transformer inference engine, written from matrix multiplications up."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenloom.errors import GenerationError, LoadError, RequestError
from tokenloom.params import SamplingParams

if TYPE_CHECKING:
    from tokenloom.api import LLM

__all__ = ["LLM", "GenerationError", "LoadError", "RequestError", "SamplingParams"]


def __getattr__(name: str) -> object:
    # LLM brings torch with it, which `tokenloom --help` and the scheduler's tests do without.
    if name == "LLM":
        return import_module("tokenloom.api").LLM
    raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
