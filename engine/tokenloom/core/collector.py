"""Tells whether the garbage collector is at work.

It runs finalizers on whichever thread happens to allocate, in the middle of any line, and so under any lock.
A finalizer must therefore never wait for another thread, which may need that lock.
"""

import gc
from collections import OrderedDict

# The collector calls back with the name of each phase, which moves that name to the end. A callback written
# in Python would be plainer, but a Ctrl-C that came during a collection would be raised in it, and be lost.
PHASES = OrderedDict.fromkeys(["start", "stop"])
gc.callbacks.append(PHASES.move_to_end)  # type: ignore[arg-type]


def is_collecting() -> bool:
    return list(PHASES)[-1] == "start"
