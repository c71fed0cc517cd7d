"""`span`: the `range` to use in a kernel when a bound is known only at run time.

The compiler overlaps the loads of a `for` loop with its arithmetic, and doesn't for a `while` loop.
But Triton 3.6's interpreter can't make a Python integer of a run-time bound under recent numpy. So
the compiler gets its own `tl.range`, and the interpreter a generator that only compares and adds.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret


def _interpreted_range(
    start: tl.tensor, end: tl.tensor, step: tl.tensor, **hints: int
) -> Iterator[tl.tensor]:
    while start < end:
        yield start
        start = start + step


span = _interpreted_range if INTERPRETED else tl.range
