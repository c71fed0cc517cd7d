"""Loads a model, and holds the three ways to use it: `prompts`, `jobs` and `view`.

Only the engine's thread holds the engine. So when that is closed the model's memory is freed at once,
whoever still has a job, a stream or a traceback that leads here.
"""

import os
from dataclasses import replace

from tokenloom.cache.misses import History
from tokenloom.cache.prefix import scope_of
from tokenloom.core.build import build_engine
from tokenloom.core.engine import Engine
from tokenloom.core.roofline import Roofline, measure_roofline
from tokenloom.core.thread import EngineThread
from tokenloom.core.view import EngineView
from tokenloom.devices.choice import DTYPES, describe_device
from tokenloom.devices.memory import return_freed_memory
from tokenloom.model.quantisation import rounds_anything
from tokenloom.model.runner import Runner
from tokenloom.options import Options
from tokenloom.service.jobs import JobBuilder
from tokenloom.service.sources import Sources, as_load_errors, open_sources
from tokenloom.text.prompt.builder import PromptBuilder
from tokenloom.text.prompt.renderer import ChatRenderer
from tokenloom.text.tokenizer import Tokenizer
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_weights.checkpoint import Checkpoint


class Service:
    def __init__(
        self, model: str | os.PathLike[str] | Sources, options: Options, memory: int | None = None
    ) -> None:
        """It is sized to `memory` bytes, or else to what is free."""
        sources = model if isinstance(model, Sources) else open_sources(model, options)
        checkpoint, draft = sources.target, sources.draft
        prompts = prompts_for(checkpoint)  # first, so that a fault in them shows at once
        with as_load_errors():
            engine = build_engine(checkpoint, sources.open_kernels(options), options, draft, memory)
        self.name, self.context = checkpoint.name, engine.runner.context
        self.description = describe(engine, options, checkpoint, draft)
        self._history = History(options.cache_ttl) if options.prefix_cache else None
        self._thread = EngineThread(engine, options.step_timeout, options.max_queue)

        self.prompts = replace(prompts, context=self.context)
        self.jobs = JobBuilder(
            model=self.name,
            prompts=self.prompts,
            sampling_defaults=checkpoint.sampling_defaults,
            end_tokens=end_tokens_of(checkpoint, prompts.tokenizer),
            history=self._history,
            thread=self._thread,
            tool_stream=options.tool_stream,
        )
        self.view = EngineView(self._thread)

    def forget(self, api_key: str, cache_salt: str) -> tuple[int, int]:
        """Erases one scope, and says how many blocks it had in memory and on disk."""
        scope = scope_of(api_key, cache_salt)
        if self._history:
            self._history.forget(scope)
        return self._thread.call(lambda: self._thread.engine.scheduler.forget(scope))

    def measure_roofline(self) -> Roofline:
        return measure_roofline(self._thread)

    def close(self) -> None:
        self._thread.close()
        return_freed_memory()


def prompts_for(checkpoint: Checkpoint) -> PromptBuilder:
    """Its context is 0, for the caller to replace once the engine has been sized."""
    tokenizer = Tokenizer(checkpoint.tokenizer_json)
    renderer = ChatRenderer(tokenizer, checkpoint.chat_templates, checkpoint.special_tokens)
    return PromptBuilder(tokenizer, renderer, 0, checkpoint.spec.vocab_size)


def end_tokens_of(checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    """Those that the model's configs name by id, and the one that its tokenizer names by its text.

    Either may name a token that has no logit, which the model can never write.
    """
    eos = checkpoint.special_tokens.get("eos_token")
    named = checkpoint.end_tokens | {token for token, text in tokenizer.control.items() if text == eos}
    return frozenset(token for token in named if 0 <= token < checkpoint.spec.vocab_size)


def describe(
    engine: Engine, options: Options, target: Checkpoint, draft: Checkpoint | None
) -> dict[str, str]:
    """The table that `tokenloom serve` starts with."""
    kernels, disk = engine.runner.kernels, engine.scheduler.cache.disk
    dtype = next(name for name, dtype in DTYPES.items() if dtype == kernels.dtype)
    rounded = target.block_types + (options.quantize,) * rounds_anything(target, options.quantize)
    listed = " and ".join(filter(None, [", ".join(rounded[:-1]), *rounded[-1:]]))
    quantised = f", {listed} weights" if rounded else ""
    drafters = f"lookup, {draft.name}" if draft else "lookup"
    table = {
        "model": f"{target.name} ({dtype}{quantised})",
        "device": describe_device(kernels.device),
        "kernels": kernels.describe(),
        "speculation": "off" if options.guesses == 0 else f"{options.speculate} ({drafters})",
        "context": f"{engine.runner.context:,} tokens",
        "KV cache": describe_pool(engine.runner, options),
    }
    if disk:
        table["disk cache"] = str(disk.folder)
    return table


def describe_pool(runner: Runner, options: Options) -> str:
    layout, pages = runner.layout, runner.pool.blocks
    size = f"{pages.nbytes / 1e9:.2f} GB" + ", int8" * (options.kv_dtype == "int8")
    text = f"{int(len(pages) / layout.whole_block) * BLOCK_SIZE:,} tokens ({size})"
    if layout.state_pages:
        return f"{text}, of which each state or snapshot takes {layout.state_pages * BLOCK_SIZE:,}"
    return text + ", or more where they have left a window" * bool(layout.window_pages)
