"""Puts an engine together from weights, a back end and options."""

from tokenloom.cache.paged import PagedCache
from tokenloom.core.engine import Engine
from tokenloom.core.scheduler import Scheduler
from tokenloom.core.sizing import check_weights_fit, choose_sizes, weight_bytes
from tokenloom.model.decoder import Decoder
from tokenloom.model.devices import free_memory
from tokenloom.model.runner import Runner
from tokenloom.options import Options
from tokenloom_kernels.operands import BLOCK_SIZE, StepShape
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import Weights


def build_engine(weights: Weights, kernels: ReferenceKernels, options: Options) -> Engine:
    spec, item_size = weights.spec, kernels.dtype.itemsize
    free, taken = free_memory(kernels.device), weight_bytes(spec, item_size)
    check_weights_fit(taken, free)
    block_bytes = kernels.block_elements(spec.kv_shape) * item_size
    sizes = choose_sizes(spec, options, kernels.device.type == "cuda", block_bytes, free - taken)

    largest = StepShape(sizes.step_tokens, sizes.sequences, sizes.sequences, sizes.step_tokens)
    runner = Runner(Decoder(weights, kernels, sizes.context), sizes.blocks, largest, sizes.context)
    runner.prepare()
    cache = PagedCache(sizes.blocks, BLOCK_SIZE, weights.fingerprint, options.prefix_cache)
    return Engine(Scheduler(cache, sizes.step_tokens, sizes.sequences), runner)
