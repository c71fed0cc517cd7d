"""Chooses how a model's layers are kept in the pool, and builds the cache that suits them."""

import hashlib
import math
from functools import partial
from pathlib import Path

from tokenloom.cache.disk import DiskTier
from tokenloom.cache.paged import PagedCache
from tokenloom.cache.pool import Group
from tokenloom.cache.provenance import bound_to_contents
from tokenloom.cache.shared_disk import SharedDiskTier
from tokenloom.cache.states import StateCache
from tokenloom.cache.windows import WindowCache
from tokenloom.errors import LoadError
from tokenloom.model.pool_memory import kv_memory, state_memory
from tokenloom.model.runner import Runner
from tokenloom.options import Options
from tokenloom.plan import Chunk, RowSampling, Step
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_kernels.pages import MemoryShape
from tokenloom_weights.spec import AttentionSpec, ModelSpec, Weights

# A prompt is matched by the blocks that keep every token. If all layers have a window, this share keeps them.
LEAST_FULL_SHARE = 1 / 16
FULL_TAG = b"full"


def memories_of(spec: ModelSpec, options: Options, with_windows: bool = True) -> list[MemoryShape]:
    """For each layer that has a memory of its own."""
    mixers = [layer.mixer for layer in spec.layers if layer.mixer.borrows_from is None]
    windows = [
        mixer.window if isinstance(mixer, AttentionSpec) and with_windows else None for mixer in mixers
    ]
    windows = [window if window and window < spec.max_context else None for window in windows]
    if all(windows):
        keeping_all = math.ceil(len(windows) * LEAST_FULL_SHARE)
        windows[:keeping_all] = [None] * keeping_all
    int8 = options.kv_dtype == "int8"
    return [
        mixer.memory._replace(int8=int8, window=window) if isinstance(mixer, AttentionSpec) else mixer.memory
        for mixer, window in zip(mixers, windows, strict=True)
    ]


def build_cache(runner: Runner, weights: Weights, options: Options) -> PagedCache:
    layout, fingerprint, disk = runner.layout, weights.fingerprint, None
    if options.cache_dir:
        fingerprint += f"{runner.kernels.arithmetic} {options.quantize}".encode() + probe(runner)
        disk = open_disk(Path(options.cache_dir).expanduser(), options)
        try:
            fingerprint = bound_to_contents(fingerprint, weights.files, disk, FULL_TAG)
        except BaseException:
            disk.close()
            raise
    settings = len(runner.pool.blocks), BLOCK_SIZE, fingerprint, options.prefix_cache, options.cache_ttl, disk
    if layout.window_pages:
        full, windowed = (
            kv_group(runner, range(1), FULL_TAG),
            kv_group(runner, window_tables(runner), b"window"),
        )
        return WindowCache(windowed, layout.window, runner.largest.tokens, full, *settings)
    full = Group(kv_memory(runner.kernels, runner.pool, layout.places, range(1)))
    if layout.state_pages:
        states = Group(state_memory(runner.kernels, runner.pool, layout), layout.state_pages, b"state")
        return StateCache(states, full, *settings)
    return PagedCache(full, *settings)


def window_tables(runner: Runner) -> range:
    return range(1, 1 + runner.layout.window_pages)


def kv_group(runner: Runner, tables: range, tag: bytes) -> Group:
    """One of the two in a model with windows. Each also reads older files, which hold both."""
    places, memory = runner.layout.places, partial(kv_memory, runner.kernels, runner.pool)
    own = [place for place in places if place.table in tables]
    return Group(memory(own, tables), len(tables), tag, within_whole=memory(places, tables))


def open_disk(folder: Path, options: Options) -> DiskTier:
    try:
        return SharedDiskTier.open(folder, options.cache_dir_bytes, options.cache_ttl)
    except OSError as error:
        raise LoadError(f"--cache-dir {folder} can't be used: {error.strerror}. Choose another.") from error


def probe(runner: Runner) -> bytes:
    """Some real keys and values, which show a change of chip or compiler that no name does."""
    tokens = tuple(range(min(8, runner.context, runner.largest.tokens)))
    windows = tuple((page,) for page in window_tables(runner))
    runner.run(Step((Chunk(tokens, start=0, blocks=(0,), outputs=1, windows=windows),), (RowSampling(),)))
    pages = range(1 + len(windows))
    memory = kv_memory(runner.kernels, runner.pool, runner.layout.places, pages)
    memory.mark_written()
    return hashlib.sha256(memory.export_block(pages, len(tokens))).digest()
