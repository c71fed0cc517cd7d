"""Reads the fields that the protocols have in common: sampling, tools, and the answer's form."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, Field

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.params import SamplingParams
from tokenloom.protocols.thinking import ThinkingFields
from tokenloom.protocols.wire import Body, Json, Many
from tokenloom.text.conversation import Message, Output, Tool, system_count
from tokenloom.text.prompt.members import member
from tokenloom.text.schemas import require_small

# llama-server's own order, which its clients send even when they use none of the samplers that we lack.
USUAL_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
# Other servers' fields that would change the reply, and the values, beside empty ones, with which they don't.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["best_of", "typical_p", "tfs_z", "min_keep"], (1,)),
    **dict.fromkeys(["top_n_sigma", "adaptive_target", "t_max_predict_ms"], (-1,)),
    # Other ways to choose tokens
    **dict.fromkeys(["use_beam_search", "mirostat", "mirostat_mode", "dynatemp_range", "top_a"], ()),
    **dict.fromkeys(["dry_multiplier", "xtc_probability", "watermarking"], ()),
    "samplers": (USUAL_SAMPLERS, "edskypmxt"),  # by their names, or by a letter for each
    **dict.fromkeys(["logits_processors", "vllm_xargs", "repetition_detection", "n_indent"], ()),
    **dict.fromkeys(["min_tokens", "bad_words", "allowed_token_ids", "reasoning_budget_message"], ()),
    # Other grammars
    **dict.fromkeys(["grammar", "guided_grammar", "guided_whitespace_pattern", "structural_tag"], ()),
    # Another prompt or model
    **dict.fromkeys(["truncate_prompt_tokens", "chat_template", "prompt_embeds", "lora"], ()),
    # Other things to report
    **dict.fromkeys(["prompt_logprobs", "logprob_token_ids", "post_sampling_probs", "response_fields"], ()),
    **dict.fromkeys(["return_tokens", "return_token_ids", "return_tokens_as_token_ids"], ()),
    "return_prompt_text": (),
}
COMPLETIONS_ONLY: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    **dict.fromkeys(["n", "n_cmpl"], (1,)),
    **dict.fromkeys(
        ["json_schema", "guided_json", "guided_regex", "guided_choice", "structured_outputs"], ()
    ),
}
VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough and detailed answers."}
NO_SUMMARIES = "asks for a summary, which this server doesn't write. Compact in the client."
CAP_NAMES = ("max_output_tokens", "max_completion_tokens", "max_tokens", "n_predict")


class SamplingFields(Body):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = UNSUPPORTED

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int = -1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: dict[int, float] = Field(default_factory=dict, fail_fast=True)
    stop: str | Many[str] = Field(default_factory=list)
    stop_sequences: Many[str] = Field(default_factory=list)  # Anthropic's name for it
    stop_token_ids: Many[int] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    max_tokens: int | None = Field(None, ge=-1)
    max_completion_tokens: int | None = Field(None, ge=-1)
    max_output_tokens: int | None = Field(None, ge=-1)
    n_predict: int | None = Field(None, ge=-1)
    n: int = Field(1, validation_alias=AliasChoices("n", "n_cmpl"))
    ignore_eos: bool = False
    speculate: bool = True
    cache_salt: str = ""
    service_tier: str = ""

    @property
    def cap(self) -> int | None:
        """The most tokens that the reply may have, by whichever route's name. -1 is no cap."""
        # OpenAI's newer name takes the place of its older one. Otherwise every cap holds.
        older = self.max_tokens if self.max_completion_tokens is None else None
        caps = (self.max_output_tokens, self.max_completion_tokens, older, self.n_predict)
        return min((cap for cap in caps if cap is not None and cap >= 0), default=None)

    def with_defaults(self, defaults: Mapping[str, float]) -> Self:
        """The server's own, for the fields that the request left out. A cap counts by any of its names."""
        given = self.model_fields_set
        given = given | {"max_tokens"} if given.intersection(CAP_NAMES) else given
        return self.model_copy(update={name: value for name, value in defaults.items() if name not in given})

    def sampling(self, **more: Any) -> SamplingParams:
        """A cap of 0 is for the caller to pass on, as `JobSpec.prompt_only`."""
        fields = {name: getattr(self, name) for name in SamplingFields.model_fields if name not in CAP_NAMES}
        fields["max_tokens"] = None if self.cap is None else max(self.cap, 1)
        fields["stop"] = fields.pop("stop_sequences") or self.stop
        fields["seed"] = None if self.seed == -1 else self.seed  # llama-server's way to ask for a random one
        return SamplingParams(priority=fields.pop("service_tier") == "priority", **fields, **more)


class ChatFields(ThinkingFields):
    tools: Many[Json] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    tool_stream: bool | None = None
    stream: bool = False

    def streamed_tools(self, tools: tuple[Tool, ...]) -> dict[str, bool | None]:
        return {tool.name: self.tool_stream for tool in tools if self.stream}


def with_verbosity(messages: tuple[Message, ...], verbosity: str, field: str) -> tuple[Message, ...]:
    """Open models have no setting for verbosity, so they are asked in words, after the system prompt."""
    if verbosity in ("", "medium"):
        return messages
    if verbosity not in VERBOSITY:
        raise RequestError(f"{field} must be low, medium or high.", field)
    place = system_count(messages)
    return (*messages[:place], Message("system", VERBOSITY[verbosity]), *messages[place:])


def read_output(form: Json, field: str, strict: bool = False) -> Output | None:
    match kind := member(form, "type", str, field, None if form else "text"):
        case "text":
            return None
        case "json_object" if not form.get("schema"):
            return Output(field, {"type": "object"})
        case "regex":
            return Output(f"{field}.regex", regex=member(form, "regex", str, field))
        case "json_schema" | "json_object":
            if form.get(kind) is not None:
                form, field = member(form, kind, dict, field), f"{field}.{kind}"
            strict = member(form, "strict", bool, field, strict)
            require_small(schema := member(form, "schema", dict, field), f"{field}.schema")
            return Output(f"{field}.schema", schema, strict)
    raise RequestError(f"{field}.type must be text, json_object, json_schema or regex.", f"{field}.type")
