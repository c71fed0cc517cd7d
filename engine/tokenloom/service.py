"""A loaded model at work: prompts in, text events out. The Python API and the server both stand on it."""

import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

from tokenloom import limits
from tokenloom.cache.misses import History
from tokenloom.cache.prefix import scope_of
from tokenloom.core.build import build_engine
from tokenloom.core.thread import EngineThread
from tokenloom.embedder import Embedder
from tokenloom.errors import LoadError, RequestError
from tokenloom.model.devices import DTYPES, choose_device, choose_dtype, describe_device, open_kernels
from tokenloom.options import Options
from tokenloom.params import SamplingParams
from tokenloom.plan import Request
from tokenloom.text.account import CacheAccount
from tokenloom.text.chat import ChatRenderer, Prompt
from tokenloom.text.conversation import Conversation, Rules
from tokenloom.text.events import Delta
from tokenloom.text.formats import END_THINK, THINK
from tokenloom.text.layout import layout_of
from tokenloom.text.parser import ReplyParser
from tokenloom.text.tokenizer import Tokenizer, check_same_tokens
from tokenloom.text.writer import ReplyWriter
from tokenloom_kernels.operands import BLOCK_SIZE, DeviceError
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.spec import CheckpointError

if TYPE_CHECKING:
    from tokenloom.text.grammar import Grammars

T = TypeVar("T")
NO_RULES = Rules()


@dataclass(frozen=True, slots=True)
class Job:
    """A caller's request, checked and ready to start: one engine request for each choice of each prompt."""

    writers: dict[Request, ReplyWriter]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.writers if request.choice == 0)


class Service:
    def __init__(
        self, model: str | os.PathLike[str], options: Options, embedding_model: str | None = None
    ) -> None:
        self.embedder = Embedder(embedding_model, options) if embedding_model else None
        try:
            device = choose_device(options)
            checkpoint = open_checkpoint(model)
            self.tokenizer = Tokenizer(checkpoint.tokenizer_file)
            self.chat = ChatRenderer(self.tokenizer, checkpoint.chat_templates, checkpoint.special_tokens)
            draft = open_checkpoint(options.draft) if options.draft and options.guesses != 0 else None
            if draft:
                check_same_tokens(checkpoint.tokenizer_file, draft.tokenizer_file)
            self.kernels = open_kernels(options, device, choose_dtype(options, device, checkpoint.dtype))
            self.engine = build_engine(checkpoint, self.kernels, options, draft)
        except (CheckpointError, DeviceError) as error:
            raise LoadError(str(error)) from error
        self._quantised = "" if options.quantize == "none" else f", {options.quantize} weights"
        self.name, self.vocab_size = checkpoint.name, checkpoint.spec.vocab_size
        drafters = ["lookup", *([draft.name] if draft else [])]
        self._speculation = "off" if options.guesses == 0 else f"{options.speculate} ({', '.join(drafters)})"
        self.context = self.engine.runner.context
        self._defaults: dict[str, Any] = checkpoint.sampling_defaults
        eos = checkpoint.special_tokens.get("eos_token")
        self._end_tokens = checkpoint.end_tokens | {
            i for i, text in self.tokenizer.control.items() if text == eos
        }
        self.special_tokens = checkpoint.special_tokens
        self._tags = frozenset(
            filter(None, [self.chat.format.tag, self.chat.format.end_tag, THINK, END_THINK])
        )
        self._grammars = cache(self._load_grammars)
        self._history = History(options.cache_ttl) if options.prefix_cache else None
        self._thread = EngineThread(self.engine, options.step_timeout)
        self.max_queue = options.max_queue

    @property
    def failure(self) -> str | None:
        """Why the engine has stopped for good, if it has."""
        return self._thread.failure

    def describe(self) -> dict[str, str]:
        pool = self.engine.runner.pool.blocks
        dtype = next(name for name, dtype in DTYPES.items() if dtype == self.kernels.dtype)
        return {
            "model": f"{self.name} ({dtype}{self._quantised})",
            "device": describe_device(self.kernels.device),
            "kernels": self.kernels.describe(),
            "speculation": self._speculation,
            "context": f"{self.context:,} tokens",
            "KV cache": f"{len(pool) * BLOCK_SIZE:,} tokens ({pool.nbytes / 1e9:.2f} GB)",
            **({"disk cache": str(disk.folder)} if (disk := self.engine.scheduler.cache.disk) else {}),
            **({"embeddings": self.embedder.name} if self.embedder else {}),
        }

    def chat_prompt(self, conversation: Conversation, field: str = "messages") -> Prompt:
        return self.chat.prompt(conversation, self.context, field)

    def raw_prompt(self, prompt: str | Sequence[int]) -> Prompt:
        limits.require_short(len(prompt), self.context, "prompt")
        if isinstance(prompt, str):
            return Prompt(self.tokenizer.encode_prompt(prompt))
        self.check_ids(prompt, "prompt")
        return Prompt([int(token) for token in prompt])

    def prepare(
        self, prompts: Sequence[Prompt], params: SamplingParams, rules: Rules = NO_RULES, api_key: str = ""
    ) -> Job:
        """Refuses with a RequestError whatever the engine couldn't finish."""
        self.check_ids(list(params.logit_bias), "logit_bias")
        unset = {name: value for name, value in self._defaults.items() if getattr(params, name) is None}
        params = replace(params, **unset)
        limits.require_at_most(len(prompts) * params.n, self.max_queue, "choices", "n")
        expected = params.prediction[: limits.CHARACTERS_A_TOKEN * self.context]
        prediction = tuple(self.tokenizer.encode(self.tokenizer.guard(expected))[: self.context])
        self.check_ids(prediction, "prediction")
        writers: dict[Request, ReplyWriter] = {}
        scope = scope_of(api_key, params.cache_salt)
        for prompt in prompts:
            room, layout = self._room_after(prompt), layout_of(prompt, rules, self.chat.format)
            new_grammar = (
                self._grammars().compile(layout, len(prompt.tokens), scope) if layout.constrained else None
            )
            if params.ignore_eos and new_grammar:  # a grammar has the last word on where a reply ends
                bias = {**params.logit_bias, **dict.fromkeys(self._end_tokens, -100)}
                params = replace(params, ignore_eos=False, logit_bias=bias)
            end_tokens = frozenset() if params.ignore_eos else self._end_tokens
            stops = params.stop_strings + (() if params.ignore_eos else prompt.stops)
            silent = end_tokens | {
                i
                for i, text in self.tokenizer.special.items()
                if text not in self._tags or not (layout.format or layout.thinking != "never")
            }
            seed = secrets.randbits(64) if params.seed is None else params.seed
            account = CacheAccount(None if prompt.scored else self._history, scope, prompt, self.tokenizer)
            for choice in range(params.n):
                writer = ReplyWriter(
                    len(writers),
                    self.tokenizer,
                    ReplyParser(layout, stops),
                    silent,
                    prompt.drop_space,
                    None if choice else account,
                )
                request = Request(
                    prompt=prompt.tokens,
                    params=params,
                    max_tokens=min(params.max_tokens or room, room),
                    scope=scope,
                    seed=seed,
                    choice=choice,
                    end_tokens=end_tokens,
                    grammar=new_grammar() if new_grammar else None,
                    score_prompt=prompt.scored,
                    steps=[] if prompt.traced else None,
                    prediction=prediction,
                    should_stop=writer.write,
                )
                writers[request] = writer
        return Job(writers)

    def start(self, job: Job, emit: Callable[[Delta], None]) -> None:
        """`emit` is called on the engine's thread. Each choice's last delta has a finish."""
        self._thread.submit(
            job.writers, lambda event: emit(job.writers[event.request].delta(event)), self.max_queue
        )

    def cancel(self, job: Job) -> None:
        self._thread.cancel(job.writers)

    def between_steps(self, work: Callable[[], T]) -> T:
        """Runs `work` on the engine's thread, and waits for it."""
        return self._thread.call(work)

    def forget(self, api_key: str, cache_salt: str) -> tuple[int, int]:
        """Erases one scope, and says how many blocks it had in memory and on disk."""
        scope = scope_of(api_key, cache_salt)
        if self._history:
            self._history.forget(scope)
        return self.between_steps(lambda: self.engine.scheduler.forget(scope))

    def close(self) -> None:
        self._thread.close()
        if disk := self.engine.scheduler.cache.disk:
            disk.close()
        self.kernels.close()
        if self.embedder:
            self.embedder.close()

    def _load_grammars(self) -> "Grammars":
        from tokenloom.text.grammar import Grammars  # the Python API runs without llguidance

        return Grammars(self.tokenizer, self.vocab_size, self._end_tokens, self._tags)

    def check_ids(self, tokens: Sequence[int], field: str) -> None:
        for token in tokens:
            if not (isinstance(token, int | Integral) and 0 <= token < self.vocab_size):
                raise RequestError(
                    f"{field} holds {token!r}, but the model's ids run from 0 to {self.vocab_size - 1}.",
                    field,
                )

    def _room_after(self, prompt: Prompt) -> int:
        length = len(prompt.tokens)
        if length == 0:
            raise RequestError(
                f"{prompt.field} comes to no tokens. Give the model something to continue.", prompt.field
            )
        if length >= self.context:
            raise limits.too_long(
                self.context, f"{length} tokens, which leaves no room for a reply", prompt.field
            )
        if max(prompt.tokens) >= self.vocab_size:  # a tokenizer can know tokens that its model doesn't
            self.check_ids(prompt.tokens, prompt.field)
        return self.context - length
