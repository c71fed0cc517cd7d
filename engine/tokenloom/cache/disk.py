"""Keeps blocks in files, so that they outlive eviction and restarts. Any fault here is only a miss.

A finished sequence's blocks are noted, and a thread copies them out of the pool at its own pace. If the
pool wants one back first, it is copied then. The files have an index like the pool's, under serial numbers.

That thread, the writer, shares one lock with the engine's thread, which makes all the public calls. Neither
holds the lock while it copies a block or a file's contents, so neither waits for the other's copy.
Several engines may use one tier, each with a pool of its own.
"""

import fcntl
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tokenloom.cache import files
from tokenloom.cache.expiry import SWEEP_SECONDS
from tokenloom.cache.notes import Notes
from tokenloom.cache.pool import BlockMemory, Pages
from tokenloom.cache.prefix import Entry, PrefixIndex
from tokenloom.errors import GenerationError

BACKLOG_BYTES = 512 << 20  # of blocks that have left the pool and wait for a slow disk
QUIET_SECONDS = 60  # between warnings of one kind

log = logging.getLogger(__name__)


class Filed(NamedTuple):
    """A block of the pool that is to have a file."""

    entry: Entry
    pages: Pages
    memory: BlockMemory

    @property
    def place(self) -> tuple[int, BlockMemory]:
        return self.entry.block, self.memory


@dataclass(slots=True, eq=False)
class Stored:
    entry: Entry
    size: int
    used: float  # by the wall clock, which is also the file's time
    source: Filed | None = None  # until it is written, it is either in the pool
    data: memoryview | None = None  # or here

    @property
    def written(self) -> bool:
        return self.source is None and self.data is None


class DiskTier:
    def __init__(self, root: Path, limit: int, ttl: float | None) -> None:
        self.folder, self.limit, self._ttl = root / files.FOLDER, limit, ttl
        self.notes = Notes(root)
        self._handle, self._owned = files.open_folder(self.folder), False
        self._index, self._serials = PrefixIndex(), count()
        self._stored: OrderedDict[int, Stored] = OrderedDict()  # least recently used first
        self._todo: OrderedDict[Stored, None] = OrderedDict()  # to write, or to mark as used
        self._in_pool: dict[tuple[int, BlockMemory], Stored] = {}
        self._bytes = self._backlog = 0
        self._warned: dict[str, float] = {}
        self._changed, self._closing = threading.Condition(), False
        if not self._claim():
            log.warning("Another server is using %s. This one has no disk cache until that stops.", root)
        self._thread = threading.Thread(target=self._run, name="tokenloom-disk", daemon=True)
        self._thread.start()

    def keep(self, blocks: list[Filed]) -> None:
        """One text's blocks, in order. They are written first to last, and dropped last to first."""
        for memory in {block.memory for block in blocks}:
            memory.mark_written()
        cleared = bool(blocks) and self._has_lost(blocks[0].entry)
        with self._changed:
            now = time.time()
            kept = [self._note(block, cleared) for block in blocks if self._owned]
            for depth, stored in reversed(list(enumerate(kept))):
                stored.used = now - depth * 1e-6
                self._stored.move_to_end(stored.entry.block)
            self._todo.update(dict.fromkeys(kept))
            self._changed.notify_all()

    def rescue(self, block: int, memory: BlockMemory) -> None:
        """This block's pages are about to be freed. Once this returns, no copy of it counts any more."""
        if (stored := self._in_pool.get((block, memory))) is None:
            return
        if self._backlog < BACKLOG_BYTES:
            with self._as_a_miss("written", stored):
                self._copy_out(stored)
            return
        with self._changed:
            if stored.source is not None:
                self._warn("The disk is too slow for the cache, so some blocks aren't saved")
                self._drop(stored)

    def has_any(self, parent: bytes) -> bool:
        with self._changed:
            return self._index.has_children(parent)

    def has(self, parent: bytes, tokens: Sequence[int]) -> int:
        """How many of the tokens `load` would find."""
        with self._changed:
            shared, serial = self._index.closest(parent, tokens)
            return shared if shared and not self._expired(self._stored[serial]) else 0

    def review(self, parent: bytes, tokens: Sequence[int], keep: bool) -> None:
        """Counts the file with just these tokens as used, or removes it, if there is one."""
        with self._changed:
            shared, serial = self._index.closest(parent, tokens)
            if shared == len(tokens) and keep:
                self._stored.move_to_end(serial)
                self._stored[serial].used, self._todo[self._stored[serial]] = time.time(), None
            elif shared == len(tokens):
                self._drop(self._stored[serial])

    def load(
        self, parent: bytes, tokens: Sequence[int], known: int, pages: Pages, memory: BlockMemory
    ) -> int:
        """Fills the pages if a file has more than `known` of the tokens, and says how many, or else 0."""
        with self._changed:
            shared, serial = self._index.closest(parent, tokens)
            if shared <= known or self._expired(stored := self._stored[serial]):
                return 0
            source = stored.source
        if source and source.memory is memory:  # it is still in the pool, which only this thread writes to
            memory.copy_block(source.pages, pages)
            return shared
        with self._as_a_miss("read", stored):
            self._copy_out(stored)  # if it is in another engine's pool
            with self._changed:
                data = stored.data
            if data is None:
                data = memoryview(bytearray(memory.block_bytes))
                files.read(self._path(stored), data)
            memory.import_block(pages, data)
            return shared
        return 0

    def forget(self, scope: bytes) -> int:
        """Removes the scope's files, whichever model or server wrote them, and counts them."""
        with self._changed:
            doomed = [stored for stored in self._stored.values() if stored.entry.scope == scope]
            for stored in doomed:
                self._drop(stored)
            try:
                for path in files.own_files(self.folder):
                    if path.name.startswith(scope.hex()):
                        path.unlink(missing_ok=True)
            except OSError as error:
                raise GenerationError(
                    f"The cache was erased from memory, but its files can't be removed ({error.strerror}). "
                    "Make the server's --cache-dir writable, and send this request again."
                ) from error
            return len(doomed)

    def leave_pools(self) -> None:
        """Waits until the blocks kept so far have been copied out, so that their pool can be freed."""
        with self._changed:
            waiting = list(self._in_pool.values())
            while waiting and self._thread.is_alive():
                if self._changed.wait_for(lambda: waiting[-1].source is None, SWEEP_SECONDS):
                    waiting.pop()

    def close(self) -> None:
        """Finishes the writing first."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        os.close(self._handle)

    def _claim(self) -> bool:
        """One server at a time has the folder. The lock dies with its process."""
        try:
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with self._changed:
                self._owned = False
                for stored in list(self._stored.values()):
                    self._unlist(stored)
            return False
        found = []
        for path in files.own_files(self.folder):
            try:
                status = path.stat()
                found.append((status.st_mtime, status.st_size, files.read(path)))
            except OSError as error:
                if path.suffix == ".kv":
                    self._warn("A file of the disk cache can't be read", error)
                self._unlink(path)
        with self._changed:
            for used, size, entry in sorted(found):
                self._add(Stored(entry, size, used))
            self._owned = True
        self._sweep()
        return True

    def _check_folder(self) -> None:
        if not (self.folder.exists() and os.path.samestat(self.folder.stat(), os.stat(self._handle))):
            self._start_over()
        elif not self._owned:
            self._claim()
        self.notes.restore()

    def _start_over(self) -> None:
        """The folder was removed, which is how people clear a cache. What is yet to be written is kept."""
        with self._changed:
            for stored in [stored for stored in self._stored.values() if stored.written]:
                self._unlist(stored)
        old, self._handle = self._handle, files.open_folder(self.folder)
        os.close(old)
        self._claim()

    def _has_lost(self, entry: Entry) -> bool:
        """Whether its file is listed, but somebody has removed it."""
        with self._changed:
            shared, serial = self._index.closest(entry.parent, entry.tokens)
            if shared < len(entry.tokens) or not (stored := self._stored[serial]).written:
                return False
        return not os.path.exists(self._path(stored))

    def _note(self, block: Filed, cleared: bool) -> Stored:
        """With `cleared`, a file that is listed already is taken to be gone, and is written again."""
        entry = block.entry
        shared, serial = self._index.closest(entry.parent, entry.tokens)
        if shared == len(entry.tokens):
            if not (cleared and self._stored[serial].written):
                return self._stored[serial]
            self._drop(self._stored[serial])
        elif shared and shared == len(self._stored[serial].entry.tokens):  # the same block, before it grew
            self._drop(self._stored[serial])
        size = files.size_of(entry, block.memory.block_bytes)
        self._in_pool[block.place] = self._add(Stored(entry, size, 0, block))
        return self._in_pool[block.place]

    def _add(self, stored: Stored) -> Stored:
        stored.entry = stored.entry._replace(block=next(self._serials), key=None)
        self._index.add(stored.entry)
        self._stored[stored.entry.block] = stored
        self._bytes += stored.size
        return stored

    def _copy_out(self, stored: Stored) -> None:
        """Both threads may copy one block at once, and the first to finish is the one that counts.

        The engine overwrites a block only after `rescue`, which leaves `stored.source` as None. If that is
        still set when a copy has ended, the copy is whole. If it isn't, the copy may hold another text.
        """
        if (source := stored.source) is None:
            return
        data = source.memory.export_block(source.pages, len(stored.entry.tokens))
        with self._changed:
            if stored.source is not None:
                self._let_go(stored)
                stored.data = data
                self._backlog += stored.size

    def _let_go(self, stored: Stored) -> None:
        self._backlog -= stored.size * (stored.data is not None)
        if stored.source is not None:
            del self._in_pool[stored.source.place]
            self._changed.notify_all()
        stored.source = stored.data = None

    def _holds(self, stored: Stored) -> bool:
        return stored.entry.block in self._stored

    def _unlist(self, stored: Stored) -> None:
        del self._stored[stored.entry.block]
        self._index.remove(stored.entry.block)
        self._todo.pop(stored, None)
        self._bytes -= stored.size
        self._let_go(stored)

    def _unlink(self, path: Path) -> None:
        with self._as_a_miss("removed"):
            path.unlink(missing_ok=True)

    def _drop(self, stored: Stored) -> None:
        """The caller has the lock, and `stored` is still listed."""
        self._unlist(stored)
        self._unlink(self._path(stored))

    def _sweep(self) -> None:
        """Removes what is too old or doesn't fit. Only this thread makes files, so it unlinks unlocked."""
        while True:
            with self._changed:
                oldest = next(iter(self._stored.values()), None)
                if oldest is None or not (self._expired(oldest) or self._bytes > self.limit):
                    return
                self._unlist(oldest)
            self._unlink(self._path(oldest))

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._todo or self._closing, SWEEP_SECONDS)
            self._sweep()
            with self._changed:
                if self._closing and not self._todo:
                    return
            with self._as_a_miss("written"):
                self._check_folder()
            with self._changed:
                stored = self._todo.popitem(last=False)[0] if self._todo else None
            if stored:
                with self._as_a_miss("written", stored):
                    self._copy_out(stored)
                    self._write(stored)

    def _write(self, stored: Stored) -> None:
        path, data = self._path(stored), stored.data
        try:
            written = path if data is None else files.write_part(self.folder, stored.entry, data)
            with self._changed:
                if self._holds(stored):  # and not forgotten meanwhile
                    os.utime(written, (stored.used, stored.used))
                    written.replace(path)
                    self._let_go(stored)
        finally:
            path.with_suffix(".part").unlink(missing_ok=True)

    def _expired(self, stored: Stored) -> bool:
        return self._ttl is not None and time.time() - stored.used > self._ttl

    def _path(self, stored: Stored) -> Path:
        return self.folder / files.name_of(stored.entry)

    @contextmanager
    def _as_a_miss(self, done: str, stored: Stored | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with self._changed:
                if stored and not self._holds(stored):
                    return  # the other thread dropped it meanwhile, so the disk is not at fault
                self._warn(f"A file of the disk cache can't be {done}", error)
                if stored:
                    self._drop(stored)

    def _warn(self, what: str, error: OSError | None = None) -> None:
        if time.monotonic() > self._warned.get(what, -QUIET_SECONDS) + QUIET_SECONDS:
            self._warned[what] = time.monotonic()
            why = f" ({error.strerror or error})" if error else ""
            log.warning("%s%s. That costs a cache miss. Check the disk under %s.", what, why, self.folder)
