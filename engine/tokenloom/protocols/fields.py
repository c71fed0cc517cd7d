"""Reads the fields that the protocols have in common: sampling, tools, and the answer's form."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import AliasChoices, Field

from tokenloom import limits
from tokenloom.errors import RequestError
from tokenloom.params import SamplingParams
from tokenloom.protocols.wire import Body, Json, Many
from tokenloom.text.conversation import Output, Rules, Tool
from tokenloom.text.dialects import standard
from tokenloom.text.prompt.messages import member
from tokenloom.text.schemas import require_small

# Other servers' fields that would change the reply, and the values, beside empty ones, with which they don't.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["best_of", "typical_p", "tfs_z", "min_keep"], (1,)),
    **dict.fromkeys(["top_n_sigma", "adaptive_target", "t_max_predict_ms"], (-1,)),
    # Other ways to choose tokens
    **dict.fromkeys(["use_beam_search", "mirostat", "mirostat_mode", "dynatemp_range", "top_a"], ()),
    **dict.fromkeys(["dry_multiplier", "xtc_probability", "samplers", "watermarking"], ()),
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
# Tokens of reasoning. Any other effort has no limit.
EFFORTS = {"none": 0, "minimal": 0, "low": 1024, "medium": 4096}
BUDGET_FIELDS = (
    "thinking_budget",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget_tokens",
)
TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}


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
    stop_token_ids: Many[int] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    n_predict: int | None = Field(None, ge=-1)  # llama-server's cap on the reply
    n: int = Field(1, validation_alias=AliasChoices("n", "n_cmpl"))
    ignore_eos: bool = False
    speculate: bool = True
    cache_salt: str = ""
    service_tier: str = ""

    def sampling(self, max_tokens: int | None = None, **more: Any) -> SamplingParams:
        """A cap of -1 is none. A cap of 0 is for the caller to pass on, as `JobSpec.prompt_only`."""
        fields = {name: getattr(self, name) for name in SamplingFields.model_fields}
        caps = [cap or 1 for cap in (max_tokens, fields.pop("n_predict")) if cap not in (None, -1)]
        fields["max_tokens"] = min(caps, default=None)
        fields["seed"] = None if self.seed == -1 else self.seed  # llama-server's way to ask for a random one
        return SamplingParams(priority=fields.pop("service_tier") == "priority", **fields, **more)


class ChatFields(Body):
    tools: Many[Json] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: str | Json = "auto"
    chat_template_kwargs: Json = Field(default_factory=dict)
    thinking_budget: int | None = Field(None, ge=-1, validation_alias=AliasChoices(*BUDGET_FIELDS))
    tool_stream: bool | None = None
    stream: bool = False

    def streamed_tools(self, tools: tuple[Tool, ...]) -> frozenset[str] | None:
        if self.stream and self.tool_stream is None:
            return None
        return frozenset(tool.name for tool in tools if self.stream and self.tool_stream)

    def budget(self, otherwise: int | None) -> int | None:
        return otherwise if self.thinking_budget in (None, -1) else self.thinking_budget

    def template_options(self, budget: int | None, effort: str = "") -> Json:
        """Some templates turn reasoning on or off, and some tell the model how hard to think."""
        options: Json = {} if budget is None and not effort else {"enable_thinking": budget != 0}
        if effort:
            options["reasoning_effort"] = TEMPLATE_EFFORTS.get(effort, "high")
        return options | self.chat_template_kwargs


def read_tool(tool: Json, field: str, schema_key: str = "parameters") -> Tool:
    name, schema = member(tool, "name", str, field), member(tool, schema_key, dict, field, {})
    if not name:
        raise RequestError(f"{field}.name is empty. Give the tool a name.", f"{field}.name")
    field, description = f"{field}.{schema_key}", member(tool, "description", str, field, "")
    require_small(schema, field)
    if standard(schema).get("type", "object") != "object":
        raise RequestError(f"{field} must be a schema of type object.", field)
    return Tool(
        name, description, schema or {"type": "object", "properties": {}}, tool.get("strict") is True, field
    )


def read_rules(choice: str | Json, **more: Any) -> Rules:
    """`tool_choice` in any protocol's spelling."""

    def name_of(tool: object) -> str:
        inner = member(tool, "function", dict, "tool_choice", member(tool, "custom", dict, "tool_choice", {}))
        return member(inner or tool, "name", str, "tool_choice")

    kind, only = choice if isinstance(choice, str) else member(choice, "type", str, "tool_choice"), None
    if isinstance(choice, dict) and kind in ("function", "custom", "tool"):
        return replace(Rules("required", (name_of(choice),), **more), parallel=False)
    if isinstance(choice, dict) and kind == "allowed_tools":
        allowed = member(choice, kind, dict, "tool_choice", choice)
        only = tuple(map(name_of, member(allowed, "tools", list, "tool_choice")))
        kind = member(allowed, "mode", str, "tool_choice", "auto")
    if kind in ("auto", "none"):
        return Rules("auto" if kind == "auto" else "none", only, **more)
    if kind in ("required", "any"):
        return Rules("required", only, **more)
    raise RequestError("tool_choice must be auto, none, required or one of the tools.", "tool_choice")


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
