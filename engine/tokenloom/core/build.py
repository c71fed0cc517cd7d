"""Puts an engine together from weights, a back end and options."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch

from tokenloom.cache.disk import DiskTier
from tokenloom.cache.paged import PagedCache
from tokenloom.core.engine import Engine
from tokenloom.core.fitting import check_weights_fit
from tokenloom.core.scheduler import Scheduler
from tokenloom.core.sizing import Sizes, choose_sizes
from tokenloom.decoding.draft_model import DraftModel
from tokenloom.decoding.drafter import Drafter
from tokenloom.decoding.forced import ForcedDrafter
from tokenloom.decoding.lookup import LookupDrafter
from tokenloom.decoding.sampler import Sampler
from tokenloom.decoding.speculator import Speculator
from tokenloom.devices.checks import require_kernels, require_recordings
from tokenloom.devices.memory import free_memory, reserved_memory, return_freed_memory
from tokenloom.errors import LoadError
from tokenloom.model.decoder import Decoder
from tokenloom.model.loading import load_decoder
from tokenloom.model.pool_memory import PoolMemory
from tokenloom.model.quantisation import Formats, bytes_read, choose_formats, formats_in, weight_bytes
from tokenloom.model.runner import Runner
from tokenloom.options import Options
from tokenloom.plan import Chunk, RowSampling, Step
from tokenloom_kernels.interface import Kernels
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_weights.spec import Weights
from tokenloom_weights.vocabulary import WithVocabulary

DRAFT_QUANTIZE = "int8"  # a draft only guesses, so rounding it changes no reply


def build_engine(
    weights: Weights, kernels: Kernels, options: Options, draft: Weights | None = None
) -> Engine:
    models = [(weights, choose_formats(weights, options.quantize))]
    if draft is not None:
        draft = WithVocabulary(draft, weights.spec.vocab_size)
        models.append((draft, choose_formats(draft, DRAFT_QUANTIZE)))
    try:
        (runner, *draft_runner), sizes = build_runners(models, kernels, options)
    except torch.OutOfMemoryError as error:
        raise LoadError(
            "The GPU ran out of memory while starting. Lower --gpu-memory-fraction, --kv-cache-tokens, "
            "--max-context or --max-step-tokens, or choose a smaller model."
        ) from error
    return_freed_memory()
    cache = build_cache(runner, weights.fingerprint, options)
    sampler, draft_model = Sampler(), None
    reading, *draft_reading = (
        partial(bytes_read, each.spec, formats, kernels.dtype) for each, formats in models
    )
    if draft is not None:
        draft_model = DraftModel(draft_runner[0], cache.pool, sampler, draft_reading[0](1) / reading(1))
    drafters: list[Drafter] = [] if options.guesses == 0 else [ForcedDrafter(), LookupDrafter()]
    speculator = Speculator(drafters, draft_model, options.guesses, sizes.largest.outputs, reading)
    return Engine(
        Scheduler(cache, sizes.step_tokens, sizes.sequences, sizes.largest.outputs),
        speculator,
        sampler,
        runner,
    )


def build_cache(runner: Runner, fingerprint: bytes, options: Options) -> PagedCache:
    memory, disk = PoolMemory(runner.pool), None
    if options.cache_dir:
        fingerprint += f"{runner.kernels.arithmetic} {options.quantize}".encode() + probe(runner)
        folder = Path(options.cache_dir).expanduser()
        try:
            disk = DiskTier(folder, options.cache_dir_bytes, options.cache_ttl, memory)
        except OSError as error:
            raise LoadError(
                f"--cache-dir {folder} can't be used: {error.strerror}. Choose another."
            ) from error
    blocks = len(runner.pool.blocks)
    return PagedCache(memory, blocks, BLOCK_SIZE, fingerprint, options.prefix_cache, options.cache_ttl, disk)


def probe(runner: Runner) -> bytes:
    """Some real keys and values, which show a change of chip, compiler or weights that no name does."""
    tokens = tuple(range(min(8, runner.context, runner.largest.tokens)))
    runner.run(Step((Chunk(tokens, start=0, blocks=(0,), outputs=1),), (RowSampling(),)))
    memory = PoolMemory(runner.pool)
    memory.mark_written()
    return hashlib.sha256(memory.export_block(0, len(tokens))).digest()


def build_runners(
    models: list[tuple[Weights, Formats]], kernels: Kernels, options: Options
) -> tuple[list[Runner], Sizes]:
    """The first model is the target. Every model has a pool with the same number of blocks."""
    specs, dtype, cuda = [model.spec for model, _ in models], kernels.dtype, kernels.device.type == "cuda"
    free = free_memory(kernels.device, options)
    weight_sizes = [weight_bytes(model.spec, formats, dtype) for model, formats in models]
    check_weights_fit(models[0][0], dtype, weight_sizes, free, cuda)
    taken = sum(weight_sizes)
    block_bytes = sum(kernels.lay_out(spec.memories).page_bytes for spec in specs)
    sizes = choose_sizes(specs[0], options, cuda, block_bytes, free - taken)
    if kernels.self_test:
        for model, formats in models:
            require_kernels(kernels, model.spec, formats_in(formats))

    def runner_for(decoder: Decoder, blocks: int) -> Runner:
        return Runner(decoder, blocks, sizes.largest, min(sizes.context, decoder.spec.max_context))

    return_freed_memory()  # or the weights would settle in what the checks left, and look smaller
    before = reserved_memory(kernels.device)
    decoders = [
        load_decoder(model, kernels, min(sizes.context, model.spec.max_context), formats)
        for model, formats in models
    ]
    if cuda:
        # So far that was arithmetic. The pool gets what the real weights and the largest step leave.
        return_freed_memory()
        taken = max(taken, reserved_memory(kernels.device) - before)
        taken += working_memory(runner_for(decoder, 1) for decoder in decoders)
        sizes = choose_sizes(specs[0], options, cuda, block_bytes, free - taken)
    runners = [runner_for(decoder, sizes.blocks) for decoder in decoders]
    for runner in runners:
        if kernels.self_test:
            require_recordings(runner)
        else:
            runner.record()
    return runners, sizes


def working_memory(runners: Iterable[Runner]) -> int:
    """The bytes that steps will need on a GPU, beside the weights and the pool."""
    most = 0
    for runner in runners:  # they take turns, and so reuse each other's memory
        kernels, before = runner.kernels, reserved_memory(runner.kernels.device)
        runner.rehearse()
        step = reserved_memory(kernels.device) - before
        logits = runner.largest.outputs * runner.decoder.spec.vocab_size * torch.float32.itemsize
        # Sampling may copy the logits. Graphs keep a step's memory to themselves, and room for its logits.
        most = max(most, (step + logits) * (2 if kernels.recorded_shapes(runner.largest) else 1))
        return_freed_memory()
    return most
