"""Puts an engine together from weights, a back end and options."""

import torch

from tokenloom.cache.paged import PagedCache
from tokenloom.core.engine import Engine
from tokenloom.core.scheduler import Scheduler
from tokenloom.core.sizing import Sizes, check_weights_fit, choose_sizes, weight_bytes
from tokenloom.errors import LoadError
from tokenloom.model.checks import require_kernels, require_recordings
from tokenloom.model.decoder import Decoder
from tokenloom.model.devices import free_memory, reserved_memory
from tokenloom.model.runner import Runner
from tokenloom.options import Options
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import Weights


def build_engine(weights: Weights, kernels: ReferenceKernels, options: Options) -> Engine:
    try:
        runner, sizes = build_runner(weights, kernels, options)
    except torch.OutOfMemoryError as error:
        raise LoadError(
            "The GPU ran out of memory while starting. Lower --gpu-memory-fraction, --kv-cache-tokens, "
            "--max-context or --max-step-tokens, or choose a smaller model."
        ) from error
    cache = PagedCache(sizes.blocks, BLOCK_SIZE, weights.fingerprint, options.prefix_cache)
    return Engine(Scheduler(cache, sizes.step_tokens, sizes.sequences), runner)


def build_runner(weights: Weights, kernels: ReferenceKernels, options: Options) -> tuple[Runner, Sizes]:
    spec, item_size, cuda = weights.spec, kernels.dtype.itemsize, kernels.device.type == "cuda"
    free, taken = free_memory(kernels.device, options), weight_bytes(spec, item_size)
    check_weights_fit(taken, free, cuda)
    block_bytes = kernels.block_elements(spec.kv_shape) * item_size
    sizes = choose_sizes(spec, options, cuda, block_bytes, free - taken)
    if kernels.self_test:
        require_kernels(kernels, spec)

    before = reserved_memory(kernels.device)
    decoder = Decoder(weights, kernels, sizes.context)
    if cuda:
        # So far that was arithmetic. The pool gets what the real weights and the largest step leave.
        Runner(decoder, 1, sizes.largest, sizes.context).rehearse()
        taken = max(taken, reserved_memory(kernels.device) - before)
        sizes = choose_sizes(spec, options, cuda, block_bytes, free - taken)
    runner = Runner(decoder, sizes.blocks, sizes.largest, sizes.context)
    if kernels.self_test:
        require_recordings(runner)
    else:
        runner.record()
    return runner, sizes
