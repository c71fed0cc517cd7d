"""Fits the context, the KV pool and the step to the memory that there is."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

from tokenloom.cache.states import RUNNING_STATES
from tokenloom.cache.windows import most_window_blocks
from tokenloom.errors import LoadError
from tokenloom.options import Options
from tokenloom_kernels.operands import BLOCK_SIZE, StepShape
from tokenloom_kernels.pages import PageLayout
from tokenloom_weights.spec import ModelSpec

# On the CPU the pool shares memory with everything else that the user runs.
CPU_POOL_SHARE = 0.5
CPU_POOL_TOKENS = 65_536  # or two full contexts, if that is more
CPU_SNAPSHOTS = 46  # states that have room beside those tokens and one running sequence
LEAST_SNAPSHOTS = 3  # states that have room beside a whole context: its system prompt and its latest turn
MOST_OUTPUTS = 256  # rows of logits in one step
# Tokens in a step, and the rows that an expert should get of a step on average. It sees only its own tokens.
STEP_ON_CPU, STEP_ON_CUDA = (96, 48), (2048, 128)
LONGEST_STEP = 4  # times the usual. Beyond it a prompt gains little, and streams pause for longer
ON_CUDA = " A higher --gpu-memory-fraction leaves more."


@dataclass(frozen=True, slots=True)
class Sizes:
    context: int
    pages: int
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


def pages_for_sequence(layout: PageLayout, tokens: int, step_tokens: int) -> int:
    """The most that one running sequence of this length holds."""
    in_window = most_window_blocks(tokens, layout.window, step_tokens, BLOCK_SIZE)
    return (
        math.ceil(tokens / BLOCK_SIZE) + in_window * layout.window_pages + RUNNING_STATES * layout.state_pages
    )


def pages_for_text(layout: PageLayout, tokens: int, step_tokens: int, snapshots: int) -> int:
    """What so many tokens would take if no layer had a window, and enough to run them beside some states."""
    whole = math.ceil(math.ceil(tokens / BLOCK_SIZE) * layout.whole_block)
    return max(whole, pages_for_sequence(layout, tokens, step_tokens) + snapshots * layout.state_pages)


def choose_sizes(
    spec: ModelSpec, options: Options, cuda: bool, layout: PageLayout, page_bytes: int, spare: int
) -> Sizes:
    """`page_bytes` counts a draft's page too. `spare` is the bytes left once the weights are loaded."""
    context = options.max_context or spec.max_context
    if context > spec.max_context:
        raise LoadError(
            f"--max-context is {context:,}, but this model's limit is {spec.max_context:,} tokens."
        )
    step_tokens = options.max_step_tokens or default_step_tokens(spec, cuda)
    if options.kv_cache_tokens:
        pages = pages_for_text(layout, options.kv_cache_tokens, step_tokens, LEAST_SNAPSHOTS)
    elif cuda:
        pages = spare // page_bytes
    else:
        wanted = pages_for_text(layout, max(CPU_POOL_TOKENS, 2 * context), step_tokens, CPU_SNAPSHOTS)
        pages = min(wanted, int(spare * CPU_POOL_SHARE) // page_bytes)

    # Any one request fits the pool alone, so a request that is accepted can always finish.
    needs = partial(pages_for_sequence, layout, step_tokens=step_tokens)
    if options.max_context is None:
        for_snapshots = LEAST_SNAPSHOTS * layout.state_pages
        fitting = bisect_right(range(1, context + 1), pages - for_snapshots, key=needs)
        context = max(fitting, min(context, BLOCK_SIZE))
    if options.kv_cache_tokens and needs(context) > pages:
        raise LoadError(
            f"--max-context {context:,} doesn't fit in --kv-cache-tokens {options.kv_cache_tokens:,}. "
            "Lower the first or raise the second."
        )
    pages = max(pages, needs(context))
    if pages * page_bytes > spare:
        raise LoadError(
            f"A KV cache of {options.kv_cache_tokens or context:,} tokens needs "
            f"{gigabytes(pages * page_bytes)}, and {gigabytes(max(spare, 0))} is left beside the weights. "
            "Lower --kv-cache-tokens or --max-context, or choose a smaller model." + ON_CUDA * cuda
        )
    step_tokens = min(step_tokens, pages * BLOCK_SIZE)
    return Sizes(context, pages, step_tokens, min(step_tokens, MOST_OUTPUTS if cuda else 64))
