"""/v1/completions: text or token ids, continued with no chat template."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from tokenloom.errors import RequestError
from tokenloom.protocols.choices import CompletionAdapter, CompletionFields, finite, token_text
from tokenloom.protocols.wire import Json, Texts
from tokenloom.service.jobs import Job, JobSpec
from tokenloom.text.conversation import Rules
from tokenloom.text.reply.events import Choice, Delta, Token


class CompletionRequest(CompletionFields):
    unsupported: ClassVar = CompletionFields.unsupported | {"suffix": ()}

    prompt: Texts
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False

    def job_spec(self) -> JobSpec:
        if self.prompt == []:
            raise RequestError("prompt is an empty list. Give the model something to continue.", "prompt")
        several = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt]
        params = self.sampling(max_tokens=self.max_tokens, logprobs=self.logprobs)
        scored = self.echo and self.logprobs is not None
        rules = Rules(output=self.output())
        return JobSpec(prompts, params, rules, score_prompt=scored, prompt_only=self.max_tokens == 0)

    def adapter(self, job: Job) -> "TextAdapter":
        return TextAdapter(job, self)


class TextAdapter(CompletionAdapter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, job: Job, body: CompletionRequest) -> None:
        super().__init__(job, body)
        self._tokenizer, self._body = job.tokenizer, body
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
        prompt = self._to_echo.pop(delta.choice, [])
        # Nothing predicts the first token, so it has no score.
        first = tuple(Token(token, self._tokenizer.piece(token)) for token in prompt[:1])
        return replace(
            delta,
            text=self._tokenizer.decode(prompt) + delta.text,
            tokens=first + delta.scored + delta.tokens,
        )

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
