"""The gate's sections, the most valuable first: they start in this order, and the last may find no time.

To add a timing, write `gate/timings/NAME.py` with a function `main`, and add a line to `all_sections`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

SHARDS = 3  # of each file of checks, so that they compile side by side
# A rehearsal proves the gate's own code. `make test` runs all of the checks in the interpreter.
REHEARSED_CHECKS = "padding_token or behind_the_window"


@dataclass(frozen=True, slots=True)
class Section:
    name: str
    arguments: Sequence[str]  # Python's
    gigabytes: float  # the most that it holds on the card, with about one for CUDA itself


def checks(file: str, gigabytes: float, rehearse: bool) -> list[Section]:
    pytest = ["-m", "pytest", "--verbose", "--tb=short", "-p", "no:cacheprovider", "-p", "gate.pytest_plugin"]
    pytest += [f"tests/kernels/cuda/test_{file}.py", *(["-k", REHEARSED_CHECKS] if rehearse else [])]
    shards = 1 if rehearse else SHARDS
    return [
        Section(f"check {file} {shard + 1}", [*pytest, "--shard", str(shard), str(shards)], gigabytes)
        for shard in range(shards)
    ]


def timing(name: str, gigabytes: float) -> Section:
    """The name's first word is a module of `gate.timings`, and the rest are the arguments of its `main`."""
    return Section(name, ["-m", "gate.timings", *name.split()], gigabytes)


def models(rehearse: bool) -> tuple[str, str, str]:
    """The smallest, and the two that the targets are about."""
    return ("tiny-llama", "tiny-llama", "tiny-llama") if rehearse else ("gpt2", "llama-1b", "llama-8b")


def expert_model(rehearse: bool) -> str:
    return "tiny-gpt-oss" if rehearse else "qwen3-30b-a3b"


def hybrid_model(rehearse: bool) -> str:
    return "tiny-qwen3.5" if rehearse else "qwen3.5-27b"


def all_sections(rehearse: bool) -> list[Section]:
    """No engine here sizes its pool by the memory that is free: each is given its share."""
    smallest, small, large = models(rehearse)
    sections = [
        *checks("operations", 3, rehearse),
        *checks("attention", 3, rehearse),  # one test in one shard takes 4 more
        *([] if rehearse else checks("engine", 3, rehearse)),  # slow, and nothing new to rehearse
        *([] if rehearse else checks("blocks", 3, rehearse)),
        *checks("experts", 4, rehearse),
        *([] if rehearse else checks("delta", 3, rehearse)),  # one test in one shard takes 9 more
        timing("machine", 4),
        timing(f"ours {small}", 7),
        timing(f"ours {large}", 25),
        timing(f"blocks {large}", 10),
        timing(f"blocks {expert_model(rehearse)}", 25),
        timing(f"hybrid {hybrid_model(rehearse)}", 25),
        timing(f"busy {small}", 8),
        timing("gap", 2),
        timing(f"profile {small}", 6),
        timing(f"peer {small}", 5),
        timing("attention", 6),
        timing(f"delta {hybrid_model(rehearse)}", 8),
        timing(f"sweep {small}", 13),
        timing(f"ours {smallest}", 3),
        timing(f"peer {smallest}", 2),
        timing(f"peer {large}", 20),
    ]
    return list({section.name: section for section in sections}.values())  # a rehearsal has one model


def choose(sections: list[Section], names: Sequence[str]) -> list[Section]:
    """Those whose names start with one of `names`, or with no names, all."""
    for name in names:
        if not any(section.name.startswith(name) for section in sections):
            valid = ", ".join(repr(section.name) for section in sections)
            raise LookupError(f"No section's name starts with {name!r}. Choose from {valid}.")
    return [section for section in sections if not names or section.name.startswith(tuple(names))]
