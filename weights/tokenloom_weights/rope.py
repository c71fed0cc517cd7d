"""Turns a config's rotary settings into one frequency for each pair of a head's dimensions.

Every kind of scaling here only slows some pairs down, so the kernels need to know none of them.
The sums are in fp32 and in the order that `transformers` does them: a frequency that is off by
one bit is off by a visible angle 100,000 positions later.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import Rotary

TRAINED_CONTEXT = "original_max_position_embeddings"
TURNED_SHARE = "partial_rotary_factor"

# Any other key may change the angles. "finetuned" is a note that YaRN's own checkpoints carry.
KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", TRAINED_CONTEXT),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
}


def read_rotary(config: Settings, head_size: int) -> tuple[Rotary, int]:
    """The rotation, and how many positions it serves."""
    context = config.integer("max_position_embeddings")
    rope = config.section(rope_key(config))
    rope = rope.with_defaults(rope_theta=config.number("rope_theta", 10_000.0), **{TRAINED_CONTEXT: context})
    if config.has(TRAINED_CONTEXT):
        rope = replace(rope, values={**rope.values, TRAINED_CONTEXT: config.integer(TRAINED_CONTEXT)})

    key = "rope_type" if rope.has("rope_type") else "type"
    kind = rope.get(key, str, "default")
    if kind not in SCALINGS:
        raise rope.unsupported(key, f"Choose a model whose rope type is one of: {', '.join(SCALINGS)}.")
    rope.refuse_unless(**dict.fromkeys(sorted(rope.values.keys() - KNOWN_KEYS)))
    if kind != "proportional":
        rope.refuse_unless(partial_rotary_factor=1)
    if rope.number("rope_theta") <= 1:
        raise rope.invalid("rope_theta", "a number above 1")

    # How many positions each pair takes to turn by one radian.
    periods = rope.number("rope_theta") ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    gain = 1.0
    if kind == "yarn":
        stretch = rope.number("factor", context / rope.integer(TRAINED_CONTEXT))
        rope = replace(rope, values={**rope.values, "factor": stretch})
        gain = yarn_gain(rope)
        # Qwen's model cards switch YaRN on for long prompts and leave max_position_embeddings as it was.
        context = max(context, round(rope.integer(TRAINED_CONTEXT) * stretch))
    return Rotary(tuple(SCALINGS[kind](periods, rope).tolist()), gain), context


def read_partial_rotary(config: Settings, head_size: int, ignored: Collection[str]) -> tuple[Rotary, int]:
    """Only the start of each head is turned, as if it were a smaller head. `ignored` keys change nothing."""
    rope = config.section(rope_key(config))
    if "proportional" in (rope.values.get("rope_type"), rope.values.get("type")):
        raise rope.unsupported("rope_type" if rope.has("rope_type") else "type")
    place = rope if rope.has(TURNED_SHARE) else config
    turned = int(head_size * place.number(TURNED_SHARE, 1))
    if turned % 2 or not 0 < turned <= head_size:
        raise place.invalid(TURNED_SHARE, f"a share of {head_size} dimensions that makes whole pairs")
    rest = {key: value for key, value in rope.values.items() if key not in (TURNED_SHARE, *ignored)}
    return read_rotary(config.with_values(**{rope_key(config): rest}), turned)


def rope_key(config: Settings) -> str:
    return "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"


def unscaled(periods: Tensor, rope: Settings) -> Tensor:
    return 1.0 / periods


def linear(periods: Tensor, rope: Settings) -> Tensor:
    """Every pair slows down alike."""
    return 1.0 / periods / rope.number("factor")


def proportional(periods: Tensor, rope: Settings) -> Tensor:
    """Only the fastest pairs turn at all. The rest carry no position, and so serve at any distance."""
    if (share := rope.number("partial_rotary_factor", 1)) > 1:
        raise rope.invalid("partial_rotary_factor", "at most 1")
    frequencies = 1.0 / periods / rope.number("factor", 1)
    frequencies[int(share * len(periods)) :] = 0
    return frequencies


def llama3(periods: Tensor, rope: Settings) -> Tensor:
    """Pairs that turned often in training keep their speed, rare ones slow down, and the rest blend."""
    factor, few, many = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if many < few:
        raise rope.invalid("high_freq_factor", "at least low_freq_factor")
    frequencies = 1.0 / periods
    turns = rope.integer(TRAINED_CONTEXT) / (2 * math.pi / frequencies)
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies


def yarn(periods: Tensor, rope: Settings) -> Tensor:
    """As Llama 3's, but the blend is linear in a pair's index instead of its number of turns."""
    head_size = 2 * len(periods)

    def pair_that_turns(times: float) -> float:
        period = rope.integer(TRAINED_CONTEXT) / (times * 2 * math.pi)
        return head_size * math.log(period) / (2 * math.log(rope.number("rope_theta")))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    pairs = torch.arange(len(periods), dtype=torch.float32)
    kept = 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
    return 1.0 / (rope.number("factor") * periods) * (1 - kept) + 1.0 / periods * kept


def yarn_gain(rope: Settings) -> float:
    """Sharpens attention, which would otherwise flatten as the context stretches."""

    def gain(strength: float) -> float:
        return 0.1 * strength * math.log(max(rope.number("factor"), 1)) + 1.0

    above, below = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    return rope.number("attention_factor", gain(above) / gain(below) if above and below else gain(1))


SCALINGS: dict[str, Callable[[Tensor, Settings], Tensor]] = {
    "default": unscaled,
    "linear": linear,
    "llama3": llama3,
    "proportional": proportional,
    "yarn": yarn,
}
