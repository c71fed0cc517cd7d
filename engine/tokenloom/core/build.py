"""Puts an engine together from weights, a back end and options."""

from collections.abc import Iterable
from functools import partial

import torch

from tokenloom.core.caches import build_cache
from tokenloom.core.engine import Engine
from tokenloom.core.footprint import Footprint, Models
from tokenloom.core.scheduler import Scheduler
from tokenloom.core.sizing import Sizes
from tokenloom.decoding.draft_model import DraftModel
from tokenloom.decoding.drafter import Drafter
from tokenloom.decoding.forced import ForcedDrafter
from tokenloom.decoding.lookup import LookupDrafter
from tokenloom.decoding.sampler import Sampler
from tokenloom.decoding.speculator import Speculator
from tokenloom.devices.checks import require_kernels, require_recordings
from tokenloom.devices.memory import free_memory, reserved_memory, return_freed_memory
from tokenloom.errors import LoadError
from tokenloom.model.loading import load_decoder
from tokenloom.model.quantisation import bytes_read, choose_formats, formats_in
from tokenloom.model.readers import ONE_READER, Readers
from tokenloom.model.runner import Runner
from tokenloom.options import Options
from tokenloom_kernels.interface import Kernels
from tokenloom_weights.spec import Weights
from tokenloom_weights.vocabulary import WithVocabulary

DRAFT_QUANTIZE = "int8"  # a draft only guesses, so rounding it changes no reply


def build_engine(
    weights: Weights,
    kernels: Kernels,
    options: Options,
    draft: Weights | None = None,
    memory: int | None = None,
) -> Engine:
    """It is sized to `memory` bytes, or else to what is free."""
    models = with_formats(weights, draft, options)
    try:
        free = memory or free_memory(kernels.device, options)
        (runner, *draft_runner), sizes = build_runners(models, kernels, options, free)
    except torch.OutOfMemoryError as error:
        raise LoadError(
            "The GPU ran out of memory while starting. Lower --gpu-memory-fraction, --kv-cache-tokens, "
            "--max-context or --max-step-tokens, or choose a smaller model."
        ) from error
    return_freed_memory()
    cache = build_cache(runner, weights, options)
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
        *models[0],
    )


def plan_engine(
    weights: Weights, kernels: Kernels, options: Options, draft: Weights | None, memory: int
) -> tuple[int, int]:
    """The context that `build_engine` would give it, and the bytes that it would take. Nothing is loaded."""
    footprint = Footprint(with_formats(weights, draft, options), kernels, options)
    sizes = footprint.sizes_in(memory)
    return sizes.context, footprint.bytes_with(sizes)


def with_formats(weights: Weights, draft: Weights | None, options: Options) -> Models:
    models = [(weights, choose_formats(weights, options.quantize))]
    if draft is not None:
        draft = WithVocabulary(draft, weights.spec.vocab_size)
        models.append((draft, choose_formats(draft, DRAFT_QUANTIZE)))
    return models


def build_runners(
    models: Models, kernels: Kernels, options: Options, free: int
) -> tuple[list[Runner], Sizes]:
    specs, cuda = [model.spec for model, _ in models], kernels.device.type == "cuda"
    footprint = Footprint(models, kernels, options)
    sizes = footprint.sizes_in(free)
    if kernels.self_test:
        for model, formats in models:
            require_kernels(kernels, model.spec, formats_in(formats), options.kv_dtype == "int8")

    def runner_for(index: int, pages: int) -> Runner:
        context = min(sizes.context, specs[index].max_context)
        return Runner(decoders[index], pages, sizes.largest, context, footprint.memories[index])

    return_freed_memory()  # or the weights would settle in what the checks left, and look smaller
    before = reserved_memory(kernels.device)
    readers = (
        Readers.fitting(specs[0], kernels.threads, free - footprint.weights)
        if kernels.threads
        else ONE_READER
    )
    decoders = [
        load_decoder(model, kernels, min(sizes.context, model.spec.max_context), formats, readers)
        for model, formats in models
    ]
    if cuda:
        # So far that was arithmetic. The pool gets what the real weights and the largest step leave.
        return_freed_memory()
        taken = max(footprint.weights, reserved_memory(kernels.device) - before)
        taken += working_memory(runner_for(index, 1) for index in range(len(models)))
        sizes = footprint.sizes_in(free - (taken - footprint.weights))
    runners = [runner_for(index, sizes.pages + more) for index, more in enumerate(footprint.more_pages)]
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
