"""Runs a table of operations on several threads in one call: the CPU's answer to a CUDA graph.

Each operation is cut into tasks, and all tasks are numbered in one series. A thread claims the next
number, waits until every task of the earlier operations is done, and runs its own. Threads wait for
tasks and never for each other, so a thread that is late or asleep holds nobody up. One that loses its core
in the middle of a task does, and `crowding.py` deals with that.
"""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_kernels.cpu.atomics import atomic_add, atomic_read, atomic_replace, pause, yield_core
from tokenloom_kernels.cpu.attention import Attention, attention, attention_tasks
from tokenloom_kernels.cpu.compiling import kept
from tokenloom_kernels.cpu.forms import FORM
from tokenloom_kernels.cpu.instruction import decode, encode
from tokenloom_kernels.cpu.int8 import Int8Embed, Int8Linear, Quantise, int8_embed, int8_linear, quantise_row
from tokenloom_kernels.cpu.matmul import Embed, Linear, embed, linear, linear_tasks
from tokenloom_kernels.cpu.memory import FP32, Pointer, call_at, inlined, kernel, pointer
from tokenloom_kernels.cpu.routed import Routed, by_experts
from tokenloom_kernels.cpu.rowwise import (
    Activate,
    AddNorm,
    AddScale,
    Cap,
    Join,
    Narrow,
    RotateAndStore,
    TakeRows,
    activate,
    add_norm,
    add_scale,
    cap_row,
    join_row,
    narrow_row,
    rotate_and_store,
    take_row,
)
from tokenloom_kernels.cpu.scratch import OWN_WORDS_LENGTH

OPERATIONS: tuple[Any, ...] = (Linear, Attention, AddNorm, Activate, RotateAndStore, Embed, TakeRows, Narrow)
OPERATIONS += (Int8Linear, Int8Embed, Quantise, Join, AddScale, Cap, Routed)
LINEAR, ATTENTION, ADD_NORM, ACTIVATE, ROTATE_AND_STORE, EMBED, TAKE_ROWS, NARROW = range(8)
INT8_LINEAR, INT8_EMBED, QUANTISE, JOIN, ADD_SCALE, CAP, ROUTED = range(8, len(OPERATIONS))

# Any other instruction has a kernel that was compiled apart. Its first argument is that kernel's address, and
# its second is into how many spans its outputs are cut, or one of the numbers below. A kernel whose tasks
# are COUNTED is first given the task COUNT, and answers with `report_count`.
APART, KERNEL, SPANS = len(OPERATIONS), 0, 1
BY_ROWS, ONE_TASK, COUNTED = 0, -1, -2
COUNT = -1
APART_SIGNATURE = types.void(types.CPointer(types.int64), types.int64, types.int64, types.CPointer(FP32))

# The words of an instruction. Its row count is read through a pointer, so one table fits any batch. That
# counts tokens, and among experts a token has several rows.
OPERATION, ROWS_AT, ROWS_EACH, FIRST_TASK, END_TASK, ARGUMENTS = range(6)
WORDS = ARGUMENTS + 32

# The words that the threads share, each on a cache line of its own. The counters only ever rise.
CLAIMED, DONE, POSTED, TABLE = range(0, 64, 16)
WORKING = TABLE + 1  # how many threads are wanted. A helper of that rank or above goes to sleep
BOARD_WORDS = 64

TASK_ROWS = 4  # for operations that go a row at a time
SPINS = 200  # before a waiting thread offers its core to others
LINGER = 4000  # such offers, a millisecond or two, before an idle helper goes to sleep
FOR_EVER = 2**62


class Program:
    def __init__(self) -> None:
        self._instructions: list[list[int]] = []
        self._tensors: list[Tensor] = []  # the table holds addresses, so these must outlive it

    def add(self, arguments: NamedTuple, rows: Tensor, each: int, routed: Routed | None) -> None:
        operation = APART if arguments._fields[KERNEL] == "kernel" else OPERATIONS.index(type(arguments))
        encoded = encode(arguments)
        if routed:
            assert len(encoded) <= OWN_WORDS_LENGTH
            operation, encoded = ROUTED, [*encode(routed), operation, *encoded]
        words = [operation, rows.data_ptr(), each, 0, 0, *encoded]
        assert len(words) <= WORDS
        self._instructions.append(words + [0] * (WORDS - len(words)))
        self._tensors += [
            value.detach() for value in (rows, *arguments, *(routed or ())) if isinstance(value, Tensor)
        ]

    @cached_property
    def table(self) -> NDArray[np.int64]:
        return np.array(self._instructions, np.int64)


@kernel
def live_rows(instruction: Pointer) -> int:
    return np.int64(pointer(instruction[ROWS_AT], np.int32(0))[0]).item() * instruction[ROWS_EACH]


@inlined
def report_count(scratch: Pointer, tasks: int) -> None:
    pointer(scratch, np.int64(0))[0] = tasks


@kernel
def count_tasks(instruction: Pointer, scratch: Pointer, dtype_tag: Any) -> int:
    rows, words = live_rows(instruction), instruction + ARGUMENTS
    if instruction[OPERATION] in (LINEAR, INT8_LINEAR):  # their arguments lie alike
        return linear_tasks(decode(Linear, words, dtype_tag).panels, rows)
    if instruction[OPERATION] == APART and words[SPANS] == COUNTED:
        call_at(words[KERNEL], words, rows, COUNT, scratch)
        return pointer(scratch, np.int64(0))[0]
    if instruction[OPERATION] == APART and words[SPANS] != BY_ROWS:
        return 1 if words[SPANS] == ONE_TASK else linear_tasks(words[SPANS], rows)
    if instruction[OPERATION] == ROUTED:
        return decode(Routed, words, dtype_tag).tasks
    if instruction[OPERATION] == ATTENTION:
        return attention_tasks(decode(Attention, words, dtype_tag))
    return (rows + TASK_ROWS - 1) // TASK_ROWS


@inlined
def run_product(
    operation: int, words: Pointer, rows: int, task: int, scratch: Pointer, dtype_tag: Any
) -> None:
    if operation == LINEAR:
        linear(decode(Linear, words, dtype_tag), rows, task)
    elif operation == INT8_LINEAR:
        int8_linear(decode(Int8Linear, words, dtype_tag), rows, task)
    else:
        call_at(words[KERNEL], words, rows, task, scratch)


routed = by_experts(run_product)


@kernel
def run_task(instruction: Pointer, task: int, scratch: Pointer, dtype_tag: Any) -> None:
    rows, words = live_rows(instruction), instruction + ARGUMENTS
    operation = instruction[OPERATION]
    if operation in (LINEAR, INT8_LINEAR, APART):
        run_product(operation, words, rows, task, scratch, dtype_tag)
    elif operation == ROUTED:
        routed(decode(Routed, words, dtype_tag), words, task, scratch, dtype_tag)
    elif operation == ATTENTION:
        attention(decode(Attention, words, dtype_tag), task, scratch)
    else:
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, rows)):
            if operation == ADD_NORM:
                add_norm(decode(AddNorm, words, dtype_tag), row)
            elif operation == ACTIVATE:
                activate(decode(Activate, words, dtype_tag), row)
            elif operation == ROTATE_AND_STORE:
                rotate_and_store(decode(RotateAndStore, words, dtype_tag), row, scratch)
            elif operation == EMBED:
                embed(decode(Embed, words, dtype_tag), row)
            elif operation == INT8_EMBED:
                int8_embed(decode(Int8Embed, words, dtype_tag), row, scratch)
            elif operation == QUANTISE:
                quantise_row(decode(Quantise, words, dtype_tag), row, scratch)
            elif operation == JOIN:
                join_row(decode(Join, words, dtype_tag), row)
            elif operation == ADD_SCALE:
                add_scale(decode(AddScale, words, dtype_tag), row)
            elif operation == CAP:
                cap_row(decode(Cap, words, dtype_tag), row)
            elif operation == TAKE_ROWS:
                take_row(decode(TakeRows, words, dtype_tag), row)
            else:
                narrow_row(decode(Narrow, words, dtype_tag), row)


@kernel
def wait_for(counter: Pointer, count: int, patience: int) -> bool:
    """Whether the counter reached `count` within `patience` tries."""
    for attempt in range(patience):
        if atomic_read(counter) >= count:
            return True
        if attempt < SPINS:
            pause()
        else:
            yield_core()
    return False


@kernel
def take_tasks(board: Pointer, scratch: Pointer, dtype_tag: Any) -> None:
    """Returns when every task that is posted now has been claimed."""
    posted, index = atomic_read(board + POSTED), 0
    while True:
        task = atomic_read(board + CLAIMED)
        if task >= posted:
            return
        # The table can't be replaced until this task is done, so it is read only after the claim.
        if atomic_replace(board + CLAIMED, task, task + 1):
            table = pointer(board[TABLE], np.int64(0))
            while task >= table[index * WORDS + END_TASK]:
                index += 1
            instruction = table + index * WORDS
            wait_for(board + DONE, instruction[FIRST_TASK], np.int64(FOR_EVER))
            run_task(instruction, task - instruction[FIRST_TASK], scratch, dtype_tag)
            atomic_add(board + DONE, 1)


def compile_work(sources: str) -> Callable[..., None]:
    @kept
    def work(board_at: int, scratch_at: int, dtype_tag: Any, table_at: int, length: int) -> None:
        """With a table, posts it and returns when it has run.

        Without, it helps until work stops coming or it isn't wanted, and `length` is the helper's rank.
        """
        _ = sources  # Numba keys its cache on a closure, but on no other file than this one
        board, scratch = pointer(board_at, np.int64(0)), pointer(scratch_at, np.float32(0))
        if not table_at:
            while wait_for(board + POSTED, atomic_read(board + CLAIMED) + 1, np.int64(LINGER)):
                if length >= atomic_read(board + WORKING):
                    return
                take_tasks(board, scratch, dtype_tag)
            return
        end = board[POSTED]
        for index in range(length):
            instruction = pointer(table_at, np.int64(0)) + index * WORDS
            instruction[FIRST_TASK] = end
            end += count_tasks(instruction, scratch, dtype_tag)
            instruction[END_TASK] = end
        board[TABLE] = table_at
        atomic_add(board + POSTED, end - board[POSTED])
        take_tasks(board, scratch, dtype_tag)
        wait_for(board + DONE, end, np.int64(FOR_EVER))

    return work


def sources_digest(*more: Path) -> str:
    package = Path(__file__).parent
    files = sorted([*package.glob("*.py"), *more])
    files += [
        package.parent / name for name in ("operands.py", "int8.py", "int8_kv.py", "noise.py", "delta.py")
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files) + FORM.name.encode()).hexdigest()


work = compile_work(sources_digest())
