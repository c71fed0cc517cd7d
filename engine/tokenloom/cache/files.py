"""The disk cache's stored format: one file a block, in a folder that only its user can enter.

    tokenloom-kv-1/SCOPE-KEY.kv    the folder's name and the magic carry the format's version
    magic, parent's key (32 bytes), token count (u32), CRC-32 (u32), token ids (u32 each), the block

Numbers are little-endian. The name is a hash of the parent and the tokens, and the CRC covers the name and
the block, so every byte is checked and a file can't pass for another.

A block is all of a model's layers, one after another. A model with windows or states has two groups of
layers, and the file of a group's block has only those. Its parent's key is then hashed with the group's tag.
A state is listed under the last block of its text, with the number of its tokens in that block before their
ids.
"""

import os
import re
import struct
import zlib
from pathlib import Path

from tokenloom.cache.prefix import Entry, block_key

FOLDER, MAGIC = "tokenloom-kv-1", b"TLKV\x01\0\0\0"
HEADER = struct.Struct("<8s32sII")
OWN_NAME = re.compile(r"([0-9a-f]{64})-[0-9a-f]{64}\.(kv|part)")
MOST_TOKENS = 4096


class DamagedError(OSError):
    pass


def name_of(entry: Entry) -> str:
    return f"{entry.scope.hex()}-{block_key(entry.parent, entry.tokens).hex()}.kv"


def open_folder(folder: Path) -> int:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    folder.chmod(0o700)
    return os.open(folder, os.O_RDONLY)


def own_files(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if OWN_NAME.fullmatch(path.name)]
    except FileNotFoundError:  # the folder may be removed at any time
        return []


def size_of(entry: Entry, block_bytes: int) -> int:
    return HEADER.size + 4 * len(entry.tokens) + block_bytes


def write_part(folder: Path, entry: Entry, data: memoryview) -> Path:
    """Under a name that no reader looks for. Renaming it publishes it whole."""
    name, count = name_of(entry), len(entry.tokens)
    part = (folder / name).with_suffix(".part")
    header = HEADER.pack(MAGIC, entry.parent, count, zlib.crc32(data, zlib.crc32(name.encode())))
    with open(part, "wb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o600)) as file:
        file.write(header + struct.pack(f"<{count}I", *entry.tokens))
        file.write(data)
    return part


def read(path: Path, into: memoryview | None = None) -> Entry:
    """What the file is of. With `into`, also reads its block there, which must be an exact fit."""
    with path.open("rb", buffering=0) as file:
        try:
            magic, parent, count, checksum = HEADER.unpack(file.read(HEADER.size))
            tokens = struct.unpack(f"<{count}I", file.read(4 * min(count, MOST_TOKENS)))
        except struct.error:
            raise DamagedError("it is cut short") from None
        entry = Entry(tokens, -1, parent, None, bytes.fromhex(path.name[:64]))
        if magic != MAGIC or name_of(entry) != path.name:
            raise DamagedError("its header is damaged")
        if into is not None:
            whole = file.readinto(into) == len(into) and not file.read(1)
            if not whole or zlib.crc32(into, zlib.crc32(path.name.encode())) != checksum:
                raise DamagedError("its checksum is wrong")
    return entry
