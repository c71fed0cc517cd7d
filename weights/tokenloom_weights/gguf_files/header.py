"""Parses the start of a GGUF file: its metadata, and where each tensor lies.

Nothing in it is believed. Every count and length is held against the bytes that are left before anything is
read or allocated for it, and the tensors must lie apart and inside the file. Only the header's own bytes are
asked for, so a file on the Hub can be checked before it is downloaded.
"""

import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenloom_weights.file_kinds import GGUF_MAGIC, LFS_POINTER, lfs_pointer
from tokenloom_weights.folder import MAX_HEADER_BYTES, Folder
from tokenloom_weights.gguf_files.rare_types import RARE_TYPES
from tokenloom_weights.gguf_files.tensor_types import COMMON_TYPES, FLOAT_TYPES
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import CheckpointError

BLOCK_TYPES = COMMON_TYPES | RARE_TYPES

VERSIONS = (2, 3)
MAX_ITEMS = 2**23  # keys, tensors and items of arrays together: each becomes an object
MAX_DIMENSIONS, MAX_NESTING = 4, 4
DEFAULT_ALIGNMENT = 32

# The kinds of value, by their numbers in the file. All but two are a format character of `struct`.
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
FLOAT32, STRING, ARRAY = 6, 8, 9
LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Stored:
    path: Path
    name: str
    shape: tuple[int, ...]  # [outputs, inputs]: the file lists them the other way round
    type: str
    start: int  # in bytes, from the start of the file
    size: int  # in bytes


@dataclass(frozen=True, slots=True)
class Header:
    metadata: Settings
    tensors: dict[str, Stored]


class DamageError(Exception):
    """The message is the cause alone."""


def shown(text: str) -> str:
    """Text from a file, fit for a message."""
    return json.dumps(text[:60] + "..." * (len(text) > 60))


class Cursor:
    """Reads values one after another, and takes more of the file only as it needs it."""

    def __init__(self, chunks: Iterator[bytes], file_size: int) -> None:
        self._chunks, self._data, self._items = chunks, bytearray(), 0
        self.file_size, self.place = file_size, 0

    def take(self, size: int) -> bytearray:
        self._fetch(size)
        self.place += size
        return self._data[self.place - size : self.place]

    def number(self, kind: str) -> Any:
        return struct.unpack(f"<{kind}", self.take(struct.calcsize(f"<{kind}")))[0]

    def count(self) -> int:
        count = self.number("Q")
        self._items += count
        if count > self.file_size - self.place or self._items > MAX_ITEMS:
            raise DamageError(f"its header counts {count:,} items at byte {self.place:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            return self._array(self.number("I"), self.count(), depth + 1)
        number = self.number(self._number_format(kind))
        # The shortest decimal that gives this fp32 is what the model's config said: 0.6, not 0.6000000238.
        return float(str(np.float32(number))) if kind == FLOAT32 else number

    def _array(self, kind: int, count: int, depth: int) -> list[Any]:
        if depth > MAX_NESTING:
            raise DamageError(f"its header nests arrays more than {MAX_NESTING} deep")
        if kind == STRING:
            return self._strings(count)
        if kind == ARRAY:
            return [self.value(ARRAY, depth) for _ in range(count)]
        layout = struct.Struct(f"<{count}{self._number_format(kind)}")
        return list(layout.unpack(self.take(layout.size)))

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so those that are fetched already take a short cut."""
        strings, data, length_at = [], self._data, LENGTH.unpack_from
        for _ in range(count):
            start = self.place + LENGTH.size
            if start <= len(data) and (end := start + length_at(data, self.place)[0]) <= len(data):
                strings.append(data[start:end].decode("utf-8", "replace"))
                self.place = end
            else:
                strings.append(self.string())
        return strings

    def _number_format(self, kind: int) -> str:
        if kind not in NUMBERS:
            raise DamageError(f"its header has a value of unknown kind {kind} before byte {self.place:,}")
        return NUMBERS[kind]

    def _fetch(self, size: int) -> None:
        end = self.place + size
        if end > self.file_size:
            raise DamageError(f"its header needs {end:,} bytes, and it has {self.file_size:,}")
        if end > MAX_HEADER_BYTES:
            raise DamageError(f"its header claims to be over {MAX_HEADER_BYTES:,} bytes long")
        while len(self._data) < end:
            if not (chunk := next(self._chunks, b"")):
                raise DamageError(f"it ends after {len(self._data):,} bytes")
            self._data += chunk


def read_header(folder: Folder, file: str) -> Header:
    path, origin = folder.root / file, f"{file} of {folder.name}"
    try:
        with folder.opening(file) as (chunks, size):
            cursor = Cursor(chunks, size)
            check_start(cursor, path, origin)
            tensor_count, metadata = cursor.count(), Settings(read_metadata(cursor), origin)
            tensors = [read_entry(cursor, path, origin) for _ in range(tensor_count)]
        alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
        return Header(metadata, placed(tensors, cursor, alignment))
    except DamageError as error:
        raise folder.damaged(file, error) from error


def check_start(cursor: Cursor, path: Path, origin: str) -> None:
    start = bytes(cursor.take(8))
    if LFS_POINTER.startswith(start):
        raise lfs_pointer(path)
    if not start.startswith(GGUF_MAGIC):
        raise DamageError(f"it begins with {shown(start.decode('latin-1'))}, and not as a GGUF file does")
    version = int.from_bytes(start[4:], "little")
    if int.from_bytes(start[4:], "big") in (1, *VERSIONS):
        raise CheckpointError(f"{origin} is a big-endian GGUF file. Choose the usual, little-endian one.")
    if version not in VERSIONS:
        raise CheckpointError(
            f"{origin} is in version {version} of GGUF, and tokenloom reads versions 2 and 3. "
            "Choose a file in one of those."
        )


def read_metadata(cursor: Cursor) -> dict[str, Any]:
    values = {}
    for _ in range(cursor.count()):
        key = cursor.string()
        if key in values:
            raise DamageError(f"it has the key {shown(key)} twice")
        values[key] = cursor.value(cursor.number("I"))
    return values


def read_entry(cursor: Cursor, path: Path, origin: str) -> Stored:
    """Its `start` still counts from the end of the header."""
    import gguf

    name, dimensions = cursor.string(), cursor.number("I")
    if not 1 <= dimensions <= MAX_DIMENSIONS:
        raise DamageError(f"tensor {shown(name)} has {dimensions:,} dimensions")
    shape = tuple(reversed([cursor.number("Q") for _ in range(dimensions)]))
    number, start = cursor.number("I"), cursor.number("Q")
    kind = next((kind for kind in gguf.GGMLQuantizationType if kind == number), None)
    if kind is None or not (kind.name in BLOCK_TYPES or kind.name in FLOAT_TYPES):
        raise CheckpointError(
            f"{origin} stores {shown(name)} in type {number if kind is None else kind.name}, which tokenloom "
            "doesn't implement. Choose another file of the model, such as its Q4_K_M or Q8_0."
        )
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % block:
        raise DamageError(f"tensor {shown(name)} has shape {list(shape)}, which {kind.name} can't hold")
    return Stored(path, name, shape, kind.name, start, math.prod(shape) // block * block_bytes)


def placed(tensors: list[Stored], cursor: Cursor, alignment: int) -> dict[str, Stored]:
    if alignment % 8:
        raise DamageError(f"its alignment, {alignment}, isn't a multiple of 8")
    data_start = cursor.place + -cursor.place % alignment
    by_name, end = {}, 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.start):
        if tensor.name in by_name:
            raise DamageError(f"it has tensor {shown(tensor.name)} twice")
        if tensor.start < end or tensor.start % alignment:
            raise DamageError(f"tensor {shown(tensor.name)} overlaps another, or isn't aligned")
        by_name[tensor.name] = replace(tensor, start=data_start + tensor.start)
        end = tensor.start + tensor.size
    if tensors and data_start + end > cursor.file_size:
        raise DamageError(f"its tensors need {data_start + end:,} bytes, and it has {cursor.file_size:,}")
    return by_name


def read_headers(folder: Folder, files: tuple[str, ...]) -> Header:
    """The parts of a split model as one. The first has the metadata, and each has some of the tensors."""
    headers = [read_header(folder, file) for file in files]
    tensors: dict[str, Stored] = {}
    for index, (file, header) in enumerate(zip(files, headers, strict=True)):
        number = header.metadata.integer("split.no", 0, least=0)
        count = header.metadata.integer("split.count", 1, least=0) or 1  # merging the parts leaves a 0
        if (number, count) != (index, len(files)):
            raise CheckpointError(
                f"{header.metadata.origin} is part {number + 1} of {count}, but isn't named so. Put all "
                f"the parts in one folder, under names that end like -{number + 1:05}-of-{count:05}.gguf."
            )
        if repeated := tensors.keys() & header.tensors.keys():
            raise folder.damaged(file, f"tensor {shown(min(repeated))} is also in an earlier part")
        tensors |= header.tensors
    return Header(headers[0].metadata, tensors)
