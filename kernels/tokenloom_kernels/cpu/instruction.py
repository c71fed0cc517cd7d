"""An operation and its arguments as one row of 64-bit words, written by Python and read by a kernel.

Each operation declares its arguments as a NamedTuple. Python fills it with tensors and numbers, and
`decode` gives the kernel the same tuple, with a typed pointer for each tensor.
"""

import struct
from typing import Annotated, Any, NamedTuple, get_args

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from tokenloom_kernels.cpu.memory import BF16, BF16_PAIR, FP32, I64

Floats = Annotated[Any, lambda stored: FP32]
Ints = Annotated[Any, lambda stored: types.int32]
Words = Annotated[Any, lambda stored: types.int64]
Bytes = Annotated[Any, lambda stored: types.uint8]
Halves = Annotated[Any, lambda stored: BF16]
Stored = Annotated[Any, lambda stored: stored]  # in the model's dtype
Packed = Annotated[Any, lambda stored: BF16_PAIR if stored == BF16 else stored]  # a matrix's weights


def encode(arguments: NamedTuple) -> list[int]:
    words = []
    for value, kind in zip(arguments, type(arguments).__annotations__.values(), strict=True):
        if kind is float:
            words.append(struct.unpack("q", struct.pack("d", value))[0])
        else:
            words.append(value.data_ptr() if isinstance(value, Tensor) else int(value or 0))
    return words


@intrinsic
def decode(typing: Any, operation: Any, words: Any, dtype_tag: Any) -> Any:
    numbers = {int: types.int64, bool: types.int64, float: FP32}
    kinds = [
        numbers.get(kind) or types.CPointer(get_args(kind)[1](dtype_tag))
        for kind in operation.instance_class.__annotations__.values()
    ]
    result = types.NamedTuple(kinds, operation.instance_class)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        fields = []
        for index, kind in enumerate(kinds):
            word = builder.load(builder.gep(values[1], [I64(index)]))
            if kind == FP32:
                word = builder.fptrunc(builder.bitcast(word, ir.DoubleType()), ir.FloatType())
            elif kind != types.int64:
                word = builder.inttoptr(word, context.get_value_type(kind))
            fields.append(word)
        return context.make_tuple(builder, result, fields)

    return result(operation, words, dtype_tag), emit
