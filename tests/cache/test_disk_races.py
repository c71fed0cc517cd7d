"""The disk tier's two threads, with one of them held still in the middle of a copy, a read or a write."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch

from serving import eventually
from tokenloom.cache import disk, files
from tokenloom.cache.disk import DiskTier, Filed
from tokenloom.cache.prefix import Entry
from tokenloom.model.pool_memory import kv_memory, pinned_buffer
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.operands import KVShape
from tokenloom_kernels.reference import ReferenceKernels

PATIENCE = 60  # seconds, after which a wait is taken to be for ever
PARENT, SCOPE, OTHER_SCOPE = b"p" * 32, b"s" * 32, b"o" * 32
WRITER, ENGINE = "tokenloom-disk", "engine"
SPARE = 9  # a block to load into


class Barrier:
    """Holds the first call that one thread makes, until it is lifted."""

    def __init__(self, thread, function):
        self.thread, self.function = thread, function
        self.reached, self.lifted = threading.Event(), threading.Event()

    def __call__(self, *arguments, **options):
        if threading.current_thread().name.startswith(self.thread) and not self.reached.is_set():
            self.reached.set()
            self.lifted.wait()
        return self.function(*arguments, **options)

    def wait(self):
        assert self.reached.wait(PATIENCE)


class FakeMemory:
    block_bytes = 4

    def __init__(self):
        self.blocks = [text_of(block) for block in range(10)]

    def copy_block(self, source, target):
        self.blocks[target[0]] = self.blocks[source[0]]

    def mark_written(self):
        """Its blocks are written at once."""

    def export_block(self, pages, tokens):
        return memoryview(self.blocks[pages[0]])

    def import_block(self, pages, data):
        self.blocks[pages[0]] = bytes(data)


def text_of(block):
    return bytes([block] * FakeMemory.block_bytes)


def entry(block, scope=SCOPE):
    return Entry((block,), block, PARENT, None, scope)


class Rig:
    """A tier with room for three blocks, and a thread that stands for the engine's."""

    def __init__(self, folder, monkeypatch):
        self.memory, self.monkeypatch, self.barriers = FakeMemory(), monkeypatch, []
        self.tier = DiskTier(folder, 3 * files.size_of(entry(0), FakeMemory.block_bytes), None)
        self.engine, self.closed = ThreadPoolExecutor(1, ENGINE), False

    def hold(self, thread, owner, name):
        barrier = Barrier(thread, getattr(owner, name))
        self.barriers.append(barrier)
        self.monkeypatch.setattr(owner, name, lambda *arguments, **options: barrier(*arguments, **options))
        return barrier

    def call(self, method, *arguments):
        """Fails if the call waits for a thread that is held."""
        return self.engine.submit(method, *arguments).result(PATIENCE)

    def keep(self, *entries):
        self.call(self.tier.keep, [Filed(each, [each.block], self.memory) for each in entries])

    def keep_until_held(self, block, owner, name):
        barrier = self.hold(WRITER, owner, name)
        self.keep(entry(block))
        barrier.wait()
        return barrier

    def save(self, block, scope=SCOPE):
        self.keep(entry(block, scope))
        eventually((self.tier.folder / files.name_of(entry(block, scope))).exists)

    def overwrite(self, block):
        self.call(self.tier.rescue, block, self.memory)
        self.memory.blocks[block] = b"next"

    def load(self, block):
        found = self.call(self.tier.load, PARENT, [block], 0, [SPARE], self.memory)
        return self.memory.blocks[SPARE] if found else None

    def close(self):
        if not self.closed:
            self.closed = True
            for barrier in self.barriers:
                barrier.lifted.set()
            self.engine.shutdown()
            self.tier.close()

    def saved(self):
        """What is on the disk once both threads have finished, by the block that it came from."""
        self.close()
        data = memoryview(bytearray(FakeMemory.block_bytes))
        return {files.read(path, data).tokens[0]: bytes(data) for path in self.tier.folder.iterdir()}


@pytest.fixture
def rig(tmp_path, monkeypatch):
    with closing(Rig(tmp_path, monkeypatch)) as rig:
        yield rig


def test_no_call_of_the_engine_waits_for_the_writers_copy(rig):
    rig.save(0)
    rig.save(1, OTHER_SCOPE)
    rig.keep_until_held(2, rig.memory, "export_block")
    assert rig.call(rig.tier.forget, OTHER_SCOPE) == 1
    rig.keep(entry(3))
    rig.overwrite(3)
    # One is in a file, one is still in the pool, and one waits in memory for the writer.
    assert [rig.load(block) for block in (0, 2, 3)] == [text_of(block) for block in (0, 2, 3)]
    assert rig.saved() == {block: text_of(block) for block in (0, 2, 3)}


def test_a_block_overwritten_during_the_writers_copy_is_saved_as_it_was(rig):
    rig.keep_until_held(1, rig.memory, "export_block")
    rig.overwrite(1)
    assert rig.saved() == {1: text_of(1)}


def test_a_block_overwritten_when_the_backlog_is_full_is_not_saved(rig, monkeypatch, caplog):
    monkeypatch.setattr(disk, "BACKLOG_BYTES", 0)
    rig.keep_until_held(1, rig.memory, "export_block")
    rig.overwrite(1)
    assert (rig.load(1), rig.saved()) == (None, {})
    assert "too slow" in caplog.text


def test_a_block_kept_again_during_the_writers_copy_is_saved_under_each_text(rig):
    rig.keep_until_held(1, rig.memory, "export_block")
    rig.overwrite(1)
    rig.keep(entry(5)._replace(block=1))
    assert rig.saved() == {1: text_of(1), 5: b"next"}


def test_a_rescue_that_the_writer_overtakes_leaves_no_backlog(rig):
    writer = rig.keep_until_held(1, rig.memory, "export_block")
    engine = rig.hold(ENGINE, rig.memory, "export_block")
    rescue = rig.engine.submit(rig.tier.rescue, 1, rig.memory)
    engine.wait()
    writer.lifted.set()
    eventually(lambda: list(rig.tier.folder.glob("*.kv")))
    engine.lifted.set()
    rescue.result(PATIENCE)
    assert (rig.saved(), rig.tier._backlog) == ({1: text_of(1)}, 0)


@pytest.mark.parametrize("stage", ["export_block", "write_part"])
def test_a_scope_forgotten_while_the_writer_has_its_block_leaves_nothing(rig, stage, caplog):
    rig.keep_until_held(1, files if stage == "write_part" else rig.memory, stage)
    assert rig.call(rig.tier.forget, SCOPE) == 1
    assert (rig.load(1), rig.saved(), rig.tier._backlog, caplog.text) == (None, {}, 0, "")


def test_the_writer_goes_on_while_the_engine_reads_and_a_file_swept_meanwhile_is_a_quiet_miss(rig, caplog):
    rig.save(0)
    writer = rig.keep_until_held(1, rig.memory, "export_block")
    rig.keep(entry(2), entry(3))  # which leaves no room for block 0
    reader = rig.hold(ENGINE, files, "read")
    load = rig.engine.submit(rig.tier.load, PARENT, [0], 0, [SPARE], rig.memory)
    reader.wait()
    writer.lifted.set()
    eventually((rig.tier.folder / files.name_of(entry(3))).exists)
    reader.lifted.set()
    assert (load.result(PATIENCE), sorted(rig.saved()), caplog.text) == (0, [1, 2, 3], "")


def test_the_engine_does_not_wait_for_the_writer_to_remove_an_old_file(rig):
    for block in range(3):
        rig.save(block)
    eventually(lambda: not rig.tier._backlog)
    unlink = Path.unlink
    barrier = Barrier(WRITER, unlink)
    rig.barriers.append(barrier)
    rig.monkeypatch.setattr(
        Path, "unlink", lambda path, **how: (barrier if path.suffix == ".kv" else unlink)(path, **how)
    )
    rig.keep(entry(3))
    barrier.wait()
    assert (rig.load(0), rig.load(1)) == (None, text_of(1))


@pytest.mark.parametrize("copier", ["writer", "rescue", "load"])
def test_a_copy_that_finds_no_pinned_memory_is_a_miss_and_later_blocks_are_saved(rig, copier, caplog):
    def refuse(*_, **__):
        raise RuntimeError("CUDA error: out of memory")

    if copier == "load":
        rig.save(1)
    elif copier == "rescue":
        writer = rig.keep_until_held(1, rig.memory, "export_block")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", refuse)
        for copy in ("export_block", "import_block"):
            patch.setattr(rig.memory, copy, lambda *_: pinned_buffer(FakeMemory.block_bytes))
        if copier == "writer":
            rig.keep(entry(1))
            eventually(lambda: caplog.text)
        elif copier == "rescue":
            rig.overwrite(1)
            writer.lifted.set()
        assert rig.load(1) is None
    rig.save(2)
    assert rig.saved() == {2: text_of(2)}
    assert "no pinned memory" in caplog.text


@pytest.mark.parametrize("layout", ["plain", "cpu"])
def test_an_export_clears_the_unused_slots_in_the_copy_and_not_in_the_pool(layout):
    shapes = [KVShape(2, 32), KVShape(1, 80)]
    kernels = (
        ReferenceKernels(torch.device("cpu"), torch.bfloat16)
        if layout == "plain"
        else CpuKernels(torch.bfloat16)
    )
    pool = kernels.new_pool(shapes, 2)
    pool.blocks[1] = 1
    memory = kv_memory(kernels, pool, kernels.lay_out(shapes).places, range(1))
    memory.import_block([0], memory.export_block([1], tokens=5))
    assert (pool.blocks[1] == 1).all()
    for layer in pool.layers:
        for part in (layer.keys, layer.values):
            assert (part[0, :, :5] == 1).all() and (part[0, :, 5:] == 0).all()


def test_two_engines_with_the_same_block_numbers_each_save_and_load_the_right_ones(rig):
    other = FakeMemory()
    other.blocks[1] = b"else"
    rig.keep_until_held(1, rig.memory, "export_block")
    rig.call(rig.tier.keep, [Filed(entry(5)._replace(block=1), [1], other)])
    rig.overwrite(1)
    assert rig.load(5) == b"else"
    assert rig.saved() == {1: text_of(1), 5: b"else"}
