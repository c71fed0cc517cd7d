"""Turns what a caller asks for into requests for the engine, and the engine's tokens back into text.

Every protocol, and the Python API, says what it wants as a `JobSpec`. `JobBuilder.build` checks that and
makes a `Job`: one engine request for each choice of each prompt. Whatever can be refused is refused here,
before the engine sees it.

Each request has a `ReplyWriter`, whose `delta` turns a step's new tokens into text. That happens off the
engine's thread. Only a stop string must be known before the next step, so for a request that has any, the
engine reads a copy of the text itself.
"""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenloom import limits
from tokenloom.cache.misses import History
from tokenloom.cache.prefix import scope_of
from tokenloom.core.outbox import Courier
from tokenloom.core.thread import EngineThread
from tokenloom.params import SamplingParams
from tokenloom.request import Request, TokenEvent
from tokenloom.service.scores import SharedScores
from tokenloom.text.conversation import Conversation, Rules
from tokenloom.text.layout import Layout, layout_of
from tokenloom.text.prompt.builder import Prompt, PromptBuilder, PromptSource
from tokenloom.text.prompt.edges import landmarks_of, message_spans
from tokenloom.text.prompt.infill import Infill
from tokenloom.text.reply.cache_account import CacheAccount
from tokenloom.text.reply.events import Delta
from tokenloom.text.reply.parser import ReplyParser
from tokenloom.text.reply.stops import Stops
from tokenloom.text.reply.writer import ReplyText, ReplyWriter
from tokenloom.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.text.grammar.compiler import Grammars


@dataclass(frozen=True, slots=True)
class JobSpec:
    prompts: Sequence[PromptSource]
    params: SamplingParams
    rules: Rules = field(default_factory=Rules)  # for tool calls, and for the form of the answer
    score_prompt: bool = False  # give the prompt's own tokens log-probabilities too
    traced: bool = False  # note what each step does for it
    prompt_only: bool = False  # compute the prompt, to cache or score it, and reply with no tokens
    # By a tool's name, whether its calls are passed on as they are written. None leaves that to the server.
    streamed_tools: Mapping[str, bool | None] = field(default_factory=dict)
    suffix: str = ""  # the text that a raw prompt's reply is to lead up to
    bare: bool = False  # a raw text gets no start token


@dataclass(frozen=True, slots=True)
class Job:
    model: str
    tokenizer: Tokenizer
    writers: dict[Request, ReplyWriter]
    _thread: EngineThread

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.writers if request.choice == 0)

    def start(self, emit: Callable[[Delta], None], courier: Courier | None = None) -> None:
        """Hands the requests to the engine's thread, which gives each to `Scheduler.add`.

        That thread then runs `Engine.step` again and again, and has the courier call `listen` with each event
        of these requests. `emit` gets the same news as text. Each choice's last delta has a finish.
        """

        scores = {
            id(request.prompt): SharedScores(range(place, place + request.params.n), len(request.prompt))
            for place, request in enumerate(self.writers)
            if request.score_prompt
        }

        def listen(event: TokenEvent) -> None:
            delta, shared = self.writers[event.request].delta(event), scores.get(id(event.request.prompt))
            for each in shared.pass_on(delta) if shared else (delta,):
                emit(each)

        self._thread.submit(self.writers.keys(), listen, courier)

    def cancel(self) -> None:
        self._thread.cancel(self.writers)


@dataclass(frozen=True)
class JobBuilder:
    model: str
    prompts: PromptBuilder
    sampling_defaults: dict[str, Any]
    end_tokens: frozenset[int]
    history: History | None  # of recent prompts, to say why one missed the cache
    thread: EngineThread
    tool_stream: bool = False  # stream every tool's calls, unless a request says otherwise

    def build(self, spec: JobSpec, api_key: str = "") -> Job:
        """Refuses with a RequestError whatever the engine couldn't finish."""
        self._check_limits(spec)
        scope, tokenizer = scope_of(api_key, spec.params.cache_salt), self.prompts.tokenizer
        prediction = self.prompts.prediction(spec.params.prediction)  # a source of guesses, if there is one
        writers: dict[Request, ReplyWriter] = {}
        job = object()  # by this the scheduler knows that the requests belong together
        for source in spec.prompts:
            prompt = self.prompts.build(self._arranged(source, spec))  # here it becomes token ids
            room = self.prompts.room_after(prompt)
            # The layout is what the reply may hold. Only tools, a schema or a thinking budget need a grammar.
            layout = layout_of(prompt.conversation, prompt.thinking, spec.rules, self.prompts.renderer.format)
            new_grammar = (
                self._grammars.compile(layout, len(prompt.tokens), scope) if layout.constrained else None
            )
            params = self._settled(spec.params, layout)
            seed = secrets.randbits(64) if params.seed is None else params.seed
            # The account will say how much of the prompt was cached, and why the rest wasn't.
            spans = message_spans(prompt, tokenizer)
            account = CacheAccount(None if spec.score_prompt else self.history, scope, prompt, spans)
            landmarks = landmarks_of(prompt, spans, tokenizer)  # for models that resume only from a snapshot
            stops = params.stop_strings + (() if params.ignore_eos else prompt.stops)
            end_tokens = self._end_tokens(params, infill=bool(spec.suffix))
            new_text = self._text_maker(spec, prompt, layout, stops, end_tokens)
            for choice in range(params.n):
                writer = ReplyWriter(
                    len(writers), new_text(), None if choice else account, room, spec.prompt_only
                )
                grammar = new_grammar() if new_grammar else None
                request = Request(
                    prompt=prompt.tokens,
                    params=params,
                    max_tokens=1 if spec.prompt_only else min(params.max_tokens or room, room),
                    scope=scope,
                    seed=seed,
                    job=job,
                    most_places=grammar.most_at_once if grammar else None,
                    choice=choice,
                    end_tokens=end_tokens,
                    grammar=grammar,
                    score_prompt=spec.score_prompt and choice == 0,
                    traced=spec.traced,
                    prediction=prediction,
                    landmarks=landmarks,
                    markup=self._markup,
                    should_stop=new_text().stops_at if stops else None,
                )
                writers[request] = writer
        return Job(self.model, tokenizer, writers, self.thread)

    def _text_maker(
        self, spec: JobSpec, prompt: Prompt, layout: Layout, strings: tuple[str, ...], ends: frozenset[int]
    ) -> Callable[[], ReplyText]:
        asked, tokenizer = spec.streamed_tools, self.prompts.tokenizer
        streamed = frozenset(name for name, on in asked.items() if (self.tool_stream if on is None else on))
        unwritten = self._unwritten_tokens(layout) if spec.params.skip_special_tokens else {}
        silent, passing = ends.union(unwritten), {t: text for t, text in unwritten.items() if t not in ends}
        stops = Stops(strings, passing, spec.params.include_stop_str_in_output)
        return lambda: ReplyText(
            tokenizer, ReplyParser(layout, tuple(stops.as_given), streamed), stops, silent, prompt.drop_space
        )

    def _arranged(self, source: PromptSource, spec: JobSpec) -> PromptSource:
        if isinstance(source, Conversation | Prompt) or not (spec.suffix or spec.bare):
            return source
        prompts, text = self.prompts, source if isinstance(source, str) else ""
        if not spec.suffix:
            return Prompt(prompts.encode(text, "prompt", bare=True)) if text else source
        limits.require_short(len(source) + len(spec.suffix), prompts.context, "prompt")
        prompts.refuse_far_too_long(prompts.tokenizer.guard(text + spec.suffix), "prompt")
        return self._infill.prompt(source if isinstance(source, str) else list(source), spec.suffix)

    def _end_tokens(self, params: SamplingParams, infill: bool) -> frozenset[int]:
        own = self.end_tokens | self._infill.end_tokens if infill else self.end_tokens
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else own)

    def _check_limits(self, spec: JobSpec) -> None:
        counted, at_fault = ("prompts times choices", "prompt") if len(spec.prompts) > 1 else ("choices", "n")
        limits.require_at_most(len(spec.prompts) * spec.params.n, self.thread.max_queue, counted, at_fault)
        self.prompts.check_ids(list(spec.params.logit_bias), "logit_bias")
        self.prompts.check_ids(spec.params.stop_token_ids, "stop_token_ids")

    def _settled(self, params: SamplingParams, layout: Layout) -> SamplingParams:
        """With the model's own default for each setting that the caller left out."""
        unset = {key: value for key, value in self.sampling_defaults.items() if getattr(params, key) is None}
        if params.ignore_eos and layout.constrained:
            # A finished grammar allows only an end token. So those are made unlikely, and still end it.
            bias = {**params.logit_bias, **dict.fromkeys(self.end_tokens, -100)}
            return replace(params, **unset, ignore_eos=False, logit_bias=bias)
        return replace(params, **unset)

    def _unwritten_tokens(self, layout: Layout) -> dict[int, str]:
        """Special tokens stay out of the text, except for the tags that the parser is to look for."""
        tags = self.prompts.renderer.tags if layout.has_markup else ()
        return {token: text for token, text in self.prompts.tokenizer.special.items() if text not in tags}

    @cached_property
    def _infill(self) -> Infill:
        return Infill(self.prompts.tokenizer)

    @cached_property
    def _markup(self) -> frozenset[int]:
        return frozenset(self.prompts.tokenizer.control)

    @cached_property
    def _grammars(self) -> "Grammars":
        from tokenloom.text.grammar.compiler import Grammars  # the Python API runs without llguidance

        prompts = self.prompts
        return Grammars(prompts.tokenizer, prompts.vocab_size, self.end_tokens, prompts.renderer.tags)
