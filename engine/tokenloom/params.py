"""How a caller asks for text to be generated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

from tokenloom import limits
from tokenloom.errors import RequestError

# name: (kind, lowest, highest)
RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "temperature": (Real, 0, 100),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, math.inf),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -math.inf, math.inf),
    "repetition_penalty": (Real, 0.01, 100),
    "repeat_last_n": (Integral, -1, math.inf),
    "frequency_penalty": (Real, -2, 2),
    "presence_penalty": (Real, -2, 2),
    "n": (Integral, 1, limits.CHOICES),
    "logprobs": (Integral, 0, limits.TOP_LOGPROBS),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """A sampling setting left at None comes from the model's generation_config.json, or else is off."""

    max_tokens: int | None = None  # None, or too many, is until the context is full
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1 keeps every token
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None  # on tokens of the prompt and the reply
    frequency_penalty: float = 0.0  # on tokens of the reply, for each time
    presence_penalty: float = 0.0  # on tokens of the reply, once
    repeat_last_n: int = -1  # the penalties see only so many of the latest tokens, or with -1 all
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()  # these end the reply as an end token does
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True  # their text is left out of the reply's
    n: int = 1
    logprobs: int | None = None  # report each token's log-probability, and this many likeliest tokens
    ignore_eos: bool = False
    prediction: str = ""  # text that the reply is expected to resemble: it changes the speed alone
    speculate: bool = True
    priority: bool = False  # scheduled ahead of requests without it
    cache_salt: str = ""  # requests share cached text only if their salts are equal

    def __post_init__(self) -> None:
        for name, (kind, lowest, highest) in RANGES.items():
            if (value := getattr(self, name)) is not None:
                check_range(name, value, kind, lowest, highest)
        for bias in self.logit_bias.values():
            check_range("logit_bias", bias, Real, -100, 100)
        if not all(isinstance(text, str) for text in self.stop_strings):
            raise RequestError("stop must be a string or a list of strings.", "stop")
        limits.require_at_most(len(self.stop_strings), limits.STOP_STRINGS, "strings", "stop")
        limits.require_at_most(len(self.stop_token_ids), limits.STOP_TOKENS, "ids", "stop_token_ids")
        longest = max(map(len, self.stop_strings), default=0)
        limits.require_at_most(longest, limits.STOP_CHARACTERS, "characters in one string", "stop")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


def check_range(name: str, value: float, kind: type, lowest: float, highest: float) -> None:
    if not isinstance(value, kind) or not lowest <= value <= highest:
        wanted = "a whole number" if kind is Integral else "a number"
        if highest < math.inf:
            wanted += f" from {lowest} to {highest}"
        elif lowest > -math.inf:
            wanted += f" of at least {lowest}"
        raise RequestError(f"{name} must be {wanted}, not {value!r}.", name)
