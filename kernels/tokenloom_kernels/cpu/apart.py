"""Kernels that only some models need are compiled apart from the rest, when one does.

Such an instruction starts with the address of its own kernel, which `program.py` calls with the instruction's
words, its rows, a task's number and the thread's scratch memory.

Numba keys its cache on a closure's values. So each such kernel has SOURCES in its closure, and the kernels
that it calls, which differ in every process, stay out.
"""

from functools import partial
from pathlib import Path

from tokenloom_kernels.cpu.compiling import kept_callback
from tokenloom_kernels.cpu.program import APART_SIGNATURE, sources_digest

compile_apart = partial(kept_callback, APART_SIGNATURE)
SOURCES = sources_digest(*Path(__file__).parent.glob("blocks/*.py"))
