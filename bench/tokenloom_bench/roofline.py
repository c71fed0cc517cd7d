"""Reads a tokenloom engine's roofline: the two limits of its machine, and some of its real steps.

A step has to read its weights and to do its arithmetic. Its operations for each byte, its *intensity*,
decide which of the two takes longer.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenloom_bench.failures import plain_words
from tokenloom_bench.records import BenchError, Json, Target, grouped

KINDS = {
    "decode": "Decoding for one user",
    "guess": "Checking guesses",
    "batch": "Decoding for several users",
    "prefill": "Prefill: reading a prompt",
}


class TypicalStep(NamedTuple):
    """The medians of the steps that have one kind and one number of tokens."""

    kind: str
    tokens: int
    bytes: float
    flop: float
    seconds: float

    @property
    def intensity(self) -> float:
        return self.flop / self.bytes

    @property
    def flop_a_second(self) -> float:
        return self.flop / self.seconds


def typical_steps(roofline: Json) -> list[TypicalStep]:
    by_kind = grouped(roofline["steps"], "kind")
    return [
        TypicalStep(kind, tokens, *(median_of(own, name) for name in ("bytes", "flop", "seconds")))
        for kind in KINDS
        for tokens, own in sorted(grouped(by_kind.get(kind, []), "tokens").items())
    ]


def median_of(steps: list[Json], name: str) -> float:
    return statistics.median(step[name] for step in steps)


def ridge(roofline: Json) -> float:
    """The intensity at which the two roofs meet."""
    return roofline["flop_a_second"] / roofline["bytes_a_second"]


def roof(roofline: Json, intensity: float) -> float:
    """The most operations a second that the machine allows."""
    return min(intensity * roofline["bytes_a_second"], roofline["flop_a_second"])


def bandwidth_of(roofline: Json) -> str:
    return f"{roofline['bytes_a_second'] / 1e9:.0f} GB/s"


def arithmetic_of(roofline: Json) -> str:
    return f"{roofline['flop_a_second'] / 1e9:.0f} GFLOP/s"


def can_be_drawn(roofline: Json) -> bool:
    """A logarithmic axis has no place for 0."""
    try:
        numbers = [
            step[name] for step in roofline["steps"] for name in ("tokens", "bytes", "flop", "seconds")
        ]
        numbers += [roofline["bytes_a_second"], roofline["flop_a_second"]]
        texts = [roofline["device"], *roofline["cautions"]]
        return (
            all(0 < number < math.inf for number in numbers)
            and all(isinstance(text, str) for text in texts)
            and bool(typical_steps(roofline))
        )
    except (LookupError, TypeError):
        return False


def measure_rooflines(
    targets: Sequence[Target], tell: Callable[[str], None]
) -> tuple[dict[str, Json], list[str]]:
    """By the target's name, and a caution for each one that should have had a roofline and has none."""
    rooflines, cautions = {}, []
    for target in targets:
        if not target.roofline:
            continue
        tell(f"Measuring the roofline of {target.name}.")
        try:
            if not can_be_drawn(roofline := target.roofline()):
                raise BenchError("Its answer lacks steps or figures. Use one version of tokenloom for both.")
            rooflines[target.name] = roofline
        except BenchError as error:
            cautions.append(f"{target.name} has no roofline. {plain_words(str(error))}")
    return rooflines, cautions


def shares(rooflines: dict[str, Json], rows: list[Json]) -> dict[str, float]:
    """How much of each limit a user gets, from the synthetic workload's lightest load."""
    found, servers = {}, {row["series"].partition(", ")[0] for row in rows}  # "A, int8" is a variant of "A"
    for series, roofline in rooflines.items():
        row = next((row for row in rows if (row["workload"], row["series"]) == ("synthetic", series)), None)
        if not (row and row["user_tok_s"]):
            continue
        place = row["load"] if len(servers) == 1 else f"{row['load']}, {series}"
        steps = {step.kind: step for step in typical_steps(roofline)}  # the largest of each kind
        if decode := steps.get("decode"):
            name = f"Decoding, {place}, of {bandwidth_of(roofline)} measured"
            found[name] = decode.bytes * row["user_tok_s"] / roofline["bytes_a_second"]
        if prefill := steps.get("prefill"):
            name = f"Prefill, {place}, of {arithmetic_of(roofline)} measured"
            tokens_a_second = (
                1000 * row["prompt_tokens"] / (row["requests"] - row["failed"]) / row["ttft_ms_p50"]
            )
            found[name] = prefill.flop / prefill.tokens * tokens_a_second / roofline["flop_a_second"]
    return found
