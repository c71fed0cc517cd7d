"""How an engine is set up. These are the keyword arguments of `LLM`, and the command line's flags."""

import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal, NamedTuple, get_args, get_origin

from tokenloom.errors import LoadError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_GUESSES = 23  # for one sequence in one step

SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)

Device = Literal["auto", "cpu", "cuda"]
Dtype = Literal["auto", "bf16", "fp16", "fp32"]
KernelChoice = Literal["auto", "reference"]


def bytes_in(text: str) -> int:
    """0 if it is no size."""
    if not (size := SIZE.fullmatch(str(text))):
        return 0
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index((size[2] or " ").lower()))


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """None leaves the choice to the engine."""

    device: Device = "auto"
    dtype: Dtype = "auto"
    quantize: Literal["none", "int8", "int4"] = "none"
    kernels: KernelChoice = "auto"
    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    max_memory: str | None = None
    kv_dtype: Literal["auto", "int8"] = "auto"
    max_step_tokens: int | None = None
    max_queue: int = 1024
    step_timeout: int = 300  # seconds
    chat_template: str | None = None  # a file's path
    tool_stream: bool = False
    prefix_cache: bool = True
    cache_dir: str | None = None
    cache_dir_size: str = "10GB"
    cache_ttl: float | None = None  # seconds since a block was last used
    draft: str | None = None
    speculate: str = "auto"  # or "off", or a number of guesses
    exact: bool = False
    cuda_graphs: bool = True
    gpu_memory_fraction: float = 0.9

    def __post_init__(self) -> None:
        for option in fields(self):
            value, flag = getattr(self, option.name), "--" + option.name.replace("_", "-")
            if get_origin(option.type) is Literal and value not in get_args(option.type):
                raise LoadError(f"{flag} must be one of {', '.join(get_args(option.type))}, not {value!r}.")
            if option.type in (int, int | None) and not (
                value is None or (isinstance(value, int) and value > 0)
            ):
                raise LoadError(f"{flag} must be a whole number of at least 1, not {value!r}.")
        if not (isinstance(self.gpu_memory_fraction, Real) and 0 < self.gpu_memory_fraction <= 1):
            raise LoadError(
                f"--gpu-memory-fraction must be above 0 and at most 1, not {self.gpu_memory_fraction!r}."
            )
        if not (
            self.cache_ttl is None or (isinstance(self.cache_ttl, Real) and 0 < self.cache_ttl < math.inf)
        ):
            raise LoadError(f"--cache-ttl must be a number of seconds above 0, not {self.cache_ttl!r}.")
        if self.cache_dir_bytes < 1000:
            raise LoadError(
                f"--cache-dir-size must be a size such as 500MB or 10GB, not {self.cache_dir_size!r}."
            )
        if self.max_memory_bytes < 1000:
            raise LoadError(f"--max-memory must be a size such as 500MB or 10GB, not {self.max_memory!r}.")
        if self.cache_dir and not self.prefix_cache:
            raise LoadError("--cache-dir needs the prefix cache. Leave out it or --no-prefix-cache.")
        if self.exact and self.kernels == "reference":
            raise LoadError("--exact needs tokenloom's own kernels. Leave out it or --kernels reference.")
        if str(self.speculate) not in ("auto", "off", *map(str, range(MOST_GUESSES + 1))):
            raise LoadError(
                f"--speculate must be auto, off or a number up to {MOST_GUESSES}, not {self.speculate!r}."
            )

    @property
    def cache_dir_bytes(self) -> int:
        return bytes_in(self.cache_dir_size)

    @property
    def max_memory_bytes(self) -> int:
        return sys.maxsize if self.max_memory is None else bytes_in(self.max_memory)

    @property
    def guesses(self) -> int | None:
        """How many to make in every step. None leaves that to the engine."""
        return None if self.speculate == "auto" else 0 if self.speculate == "off" else int(self.speculate)


class Listed(NamedTuple):
    """One of the models that a server is to offer."""

    given: str  # a Hub id or a path
    options: Options
    defaults: Mapping[str, float]  # for sampling and for the reply's length
