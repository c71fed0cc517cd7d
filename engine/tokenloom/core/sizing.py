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
# Tokens in a step, and the rows that an expert should get of a step on average. It sees only its own tokens.
STEP_ON_CPU, STEP_ON_CUDA = (96, 48), (2048, 128)
LONGEST_STEP = 4  # times the usual. Beyond it a prompt gains little, and streams pause for longer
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


def default_step_tokens(spec: ModelSpec, cuda: bool) -> int:
    """Enough that a prompt is bound by arithmetic, and no more, since replies wait for a step to end."""
    usual, expert_rows = STEP_ON_CUDA if cuda else STEP_ON_CPU
    experts = [layer.experts for layer in spec.layers if layer.experts]
    wanted = max((math.ceil(expert_rows * each.count / each.chosen) for each in experts), default=0)
    return min(max(usual, wanted), LONGEST_STEP * usual)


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
    step_tokens = min(options.max_step_tokens or default_step_tokens(spec, cuda), blocks * BLOCK_SIZE)
    return Sizes(context, blocks, step_tokens, min(step_tokens, MOST_OUTPUTS if cuda else 64))
