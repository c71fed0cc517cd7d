"""/v1/completions: text or token ids, continued with no chat template."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, Field

from tokenloom.errors import RequestError
from tokenloom.limits import TOP_LOGPROBS
from tokenloom.protocols.choices import CompletionAdapter, CompletionFields, finite, token_text
from tokenloom.protocols.fields import CAP_NAMES
from tokenloom.protocols.wire import Json, Texts
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Rules
from tokenloom.text.reply.events import Choice, Delta, Token

DEFAULT_CAP = 16  # OpenAI's, on this route alone


class CompletionRequest(CompletionFields):
    prompt: Texts
    suffix: str = ""
    add_special_tokens: bool = True
    logprobs: int | None = Field(
        None, ge=0, le=TOP_LOGPROBS, validation_alias=AliasChoices("logprobs", "n_probs")
    )
    echo: bool = False

    @property
    def cap(self) -> int | None:
        return super().cap if self.model_fields_set.intersection(CAP_NAMES) else DEFAULT_CAP

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    def job_spec(self) -> JobSpec:
        if self.prompt == []:
            raise RequestError("prompt is an empty list. Give the model something to continue.", "prompt")
        if self.suffix and self.echo:
            raise RequestError("echo can't be used with a suffix. Leave one out.", "echo")
        return JobSpec(
            self.prompts,
            self.sampling(logprobs=self.logprobs),
            Rules(output=self.output()),
            score_prompt=self.echo and self.logprobs is not None,
            prompt_only=self.cap == 0,
            suffix=self.suffix,
            bare=not self.add_special_tokens,
        )

    def adapter(self, job: Job) -> "TextAdapter":
        return TextAdapter(job, self)


class TextAdapter(CompletionAdapter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, body: CompletionRequest) -> None:
        super().__init__(job, body)
        self._tokenizer, self._body, self._given = job.tokenizer, body, body.prompts
        self._to_echo = {index: request.prompt for index, request in enumerate(job.writers) if body.echo}
        self._offsets: Counter[int] = Counter()  # characters so far, by choice

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole(list(map(self._with_echo, deltas)))

    def streamed(self, delta: Delta) -> Iterable[str]:
        self._generated -= len(delta.scored) + (delta.choice in self._to_echo)  # those are the prompt's
        return super().streamed(self._with_echo(delta))

    def whole_choice(self, index: int, choice: Choice) -> Json:
        logprobs = self._logprobs(index, choice.tokens)
        return {"text": choice.text, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def streamed_choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta.choice, delta.tokens)
        return {
            "text": delta.text,
            "logprobs": logprobs,
            "finish_reason": delta.finish and delta.finish.reason,
        }

    def _with_echo(self, delta: Delta) -> Delta:
        if not self._body.echo:
            return delta
        if not (prompt := self._to_echo.pop(delta.choice, [])):
            return replace(delta, tokens=delta.scored + delta.tokens)
        # Nothing predicts the first token, so it has no score.
        tokens = [Token(prompt[0], self._tokenizer.piece(prompt[0])), *delta.scored]
        # Start tokens have no text, but keep their entries, since callers count one for each prompt token.
        start = self._unwritten_start(prompt, self._given[delta.choice // self._body.n])
        tokens[:start] = [replace(token, piece=b"") for token in tokens[:start]]
        if self._tokenizer.leading_space and start < len(tokens):  # which decoding takes off too
            tokens[start] = replace(tokens[start], piece=tokens[start].piece.removeprefix(b" "))
        text = self._tokenizer.decode(prompt[start:]) + delta.text
        return replace(delta, text=text, tokens=(*tokens, *delta.tokens))

    def _unwritten_start(self, prompt: list[int], given: str | list[int]) -> int:
        """How many start tokens the prompt has, unless the caller wrote out their text."""
        start = self._tokenizer.start_tokens
        written = isinstance(given, str) and given.startswith(self._tokenizer.decode(start))
        return len(start) if prompt[: len(start)] == start and not written else 0

    def _logprobs(self, choice: int, tokens: tuple[Token, ...]) -> Json | None:
        if self._body.logprobs is None:
            return None
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += sum(byte & 0xC0 != 0x80 for byte in token.piece)  # bytes that start one
        return {
            "tokens": [token_text(token) for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": [
                None
                if token.logprob is None
                else {token_text(t): finite(t.logprob) for t in (*token.top, token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }
