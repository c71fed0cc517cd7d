"""Fits the context, the KV pool and the step to the memory that there is."""

import math
from dataclasses import dataclass

from tokenloom.errors import LoadError
from tokenloom.options import Options
from tokenloom_kernels.operands import BLOCK_SIZE, StepShape
from tokenloom_weights.spec import ModelSpec

# On the CPU the pool shares memory with everything else that the user runs.
CPU_POOL_SHARE = 0.5
CPU_POOL_TOKENS = 65_536  # or two full contexts, if that is more
MOST_OUTPUTS = 256  # rows of logits in one step
ON_CUDA = " A higher --gpu-memory-fraction leaves more."


@dataclass(frozen=True, slots=True)
class Sizes:
    context: int
    blocks: int
    step_tokens: int
    sequences: int

    @property
    def largest(self) -> StepShape:
        outputs = min(self.step_tokens, MOST_OUTPUTS)
        return StepShape(self.step_tokens, self.sequences, outputs, self.step_tokens)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def check_weights_fit(size: int, free: int, cuda: bool) -> None:
    if size >= free:
        raise LoadError(
            f"The weights need {gigabytes(size)} of memory, and {gigabytes(free)} is free. "
            "Choose a smaller model or a GGUF file with fewer bits, give --quantize int4 for safetensors, "
            "or close other programs." + ON_CUDA * cuda
        )


def choose_sizes(spec: ModelSpec, options: Options, cuda: bool, block_bytes: int, spare: int) -> Sizes:
    """`spare` is the memory left once the weights are loaded, in bytes."""
    context = options.max_context or spec.max_context
    if context > spec.max_context:
        raise LoadError(
            f"--max-context is {context:,}, but this model's limit is {spec.max_context:,} tokens."
        )
    if options.kv_cache_tokens:
        blocks = math.ceil(options.kv_cache_tokens / BLOCK_SIZE)
    elif cuda:
        blocks = spare // block_bytes
    else:
        wanted = math.ceil(max(CPU_POOL_TOKENS, 2 * context) / BLOCK_SIZE)
        blocks = min(wanted, int(spare * CPU_POOL_SHARE) // block_bytes)

    # Any one request fits the pool alone, so a request that is accepted can always finish.
    if options.max_context is None:
        context = min(context, max(blocks, 1) * BLOCK_SIZE)
    if options.kv_cache_tokens and context > blocks * BLOCK_SIZE:
        raise LoadError(
            f"--max-context {context:,} doesn't fit in --kv-cache-tokens {options.kv_cache_tokens:,}. "
            "Lower the first or raise the second."
        )
    blocks = max(blocks, math.ceil(context / BLOCK_SIZE))
    if blocks * block_bytes > spare:
        raise LoadError(
            f"A KV cache of {blocks * BLOCK_SIZE:,} tokens needs {gigabytes(blocks * block_bytes)}, "
            f"and {gigabytes(max(spare, 0))} is left beside the weights. "
            "Lower --kv-cache-tokens or --max-context, or choose a smaller model." + ON_CUDA * cuda
        )
    step_tokens = min(options.max_step_tokens or (2048 if cuda else 96), blocks * BLOCK_SIZE)
    return Sizes(context, blocks, step_tokens, min(step_tokens, MOST_OUTPUTS if cuda else 64))
