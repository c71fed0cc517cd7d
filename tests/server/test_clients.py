"""Real clients, unmodified, against a real server."""

from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving import CHAT, SMOL, TEXT, function, serve, user

pytestmark = pytest.mark.slow

CITY = {"city": {"enum": ["Oslo", "Lima"], "type": "string"}}
SCHEMA = function("weather", CITY)["function"]["parameters"]
QUESTION = user("What is the weather in Oslo?")


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Forecast(pydantic.BaseModel):
    place: Place
    wet: bool | None


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


def test_the_openai_sdk_streams_a_call_and_parses_the_answer(client):
    asked = {
        "model": "any",
        "tools": [openai.pydantic_function_tool(Place, name="weather")],
        "temperature": 0,
    }
    with client.chat.completions.stream(
        **asked, messages=QUESTION, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Place(city="Oslo")
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    answer = client.chat.completions.parse(
        **asked, messages=history, tool_choice="none", response_format=Forecast
    )
    assert answer.choices[0].message.parsed.place.city == "Oslo"


def test_the_openai_sdk_makes_a_round_trip_through_responses(client):
    asked = {
        "model": "any",
        "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
        "temperature": 0,
    }
    (call,) = client.responses.create(
        **asked, input=QUESTION, tool_choice={"type": "function", "name": "weather"}
    ).output
    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}]
    with client.responses.stream(**asked, input=history, tool_choice="none", text_format=Forecast) as stream:
        kinds = list(dict.fromkeys(event.type.removeprefix("response.") for event in stream))
        assert stream.get_final_response().output_parsed.place.city == "Oslo"
    assert " ".join(kinds) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.done "
        "content_part.done output_item.done completed"
    )
    with pytest.raises(openai.BadRequestError, match="whole history"):
        client.responses.create(model="any", input="Hi", previous_response_id="resp_1")


def test_the_anthropic_sdk_makes_a_round_trip(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    asked = {"model": "any", "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    with client.messages.stream(
        **asked, max_tokens=60, messages=QUESTION, tool_choice={"type": "tool", "name": "weather"}
    ) as stream:
        first = stream.get_final_message()
    result = {
        "type": "tool_result",
        "tool_use_id": first.content[0].id,
        "content": [{"type": "text", "text": "Rain."}],
    }
    history = [*QUESTION, {"role": "assistant", "content": first.content}, *user([result])]
    billing = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}]
    answer = client.messages.create(
        **asked, max_tokens=4, messages=history, system=billing, tool_choice={"type": "none"}
    )
    assert answer.content[0].text
    first_turn = first.usage.input_tokens + first.usage.cache_read_input_tokens + first.usage.output_tokens
    assert answer.usage.cache_read_input_tokens >= first_turn - 1  # the last token was never fed back
    counted = client.messages.count_tokens(**asked, messages=history).input_tokens
    assert counted == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    error = server.refusal("/v1/messages", messages=QUESTION, thread={"type": "create"})
    assert error["details"] == {"error_code": "thread_unsupported_request"}


def test_an_anthropic_reply_continues_a_prefill_up_to_a_stop_sequence(server):
    messages = [*user("Count."), {"role": "assistant", "content": "1, 2, 3,"}]
    reply = server.ok("/v1/messages", messages=messages, max_tokens=20, temperature=0, stop_sequences=[", 6"])
    assert (reply["content"][0]["text"], reply["stop_reason"]) == (" 4, 5", "stop_sequence")


def test_the_agents_sdk_runs_a_tool_and_gets_a_typed_answer(server):
    seen = []

    @agents.function_tool
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        seen.append(city)
        return "Rain."

    agents.set_tracing_disabled(True)
    model = agents.OpenAIResponsesModel(
        "any", openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused")
    )
    # The smallest model would call for ever, so after its first call the tag's first token is barred.
    settings = agents.ModelSettings(
        tool_choice="weather", temperature=0, extra_body={"logit_bias": {"44": -100}}
    )
    agent = agents.Agent(
        "forecaster", model=model, tools=[weather], output_type=Forecast, model_settings=settings
    )
    assert agents.Runner.run_sync(agent, QUESTION[0]["content"]).final_output.place.city == "Oslo"
    assert seen == ["Oslo"]


def test_requests_shaped_like_those_of_large_coding_agents_are_served(tiny):
    fields = {
        "path": {"type": "string", "format": "file-path"},
        "env": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
        "limit": {"type": "number", "exclusiveMinimum": 0, "maximum": 2**53 - 1, "default": 5},
    }
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": fields}
    names, rules = [f"mcp__files__tool_{n}" for n in range(30)], "Keep to the style of the code. " * 400
    text = {"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}}
    claude_code = {
        "system": [text],
        "messages": [
            *user([{"type": "text", "text": "<system-reminder>Hi</system-reminder>"}]),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "x"},
                    {"type": "tool_use", "id": "t", "name": names[0], "input": {}},
                ],
            },
            *user([{"type": "tool_result", "tool_use_id": "t", "content": "no", "is_error": True}]),
        ],
        "tools": [
            {"type": "web_search_20250305", "name": "web_search"},
            *({"name": n, "input_schema": schema} for n in names),
        ],
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": []},
        "metadata": {"user_id": "u"},
        "max_tokens": 3,
    }
    codex = {
        "instructions": rules,
        "input": [
            {
                "type": "message",
                "role": "developer",
                "content": [{"type": "input_text", "text": "Sandboxed."}],
            },
            *user([{"type": "input_text", "text": "Hi"}]),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
            {"type": "custom_tool_call", "call_id": "c", "name": "apply_patch", "input": "*** Begin Patch"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": "Done"},
        ],
        "tools": [
            *({"type": "function", "name": n, "strict": False, "parameters": schema} for n in names),
            {
                "type": "custom",
                "name": "apply_patch",
                "format": {"type": "grammar", "syntax": "lark", "definition": ""},
            },
            {"type": "web_search"},
        ],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "max_output_tokens": 3,
    }
    opencode = {
        "messages": [
            {"role": "system", "content": [text]},
            {"role": "system", "content": "Sandboxed."},
            *user("Hi"),
        ],
        "tools": [{"type": "function", "function": {"name": n, "parameters": schema}} for n in names],
        "stream_options": {"include_usage": True},
        "max_tokens": 3,
    }
    with serve(
        tiny(
            "llama",
            max_position_embeddings=40_000,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            hidden_size=64,
        )
    ) as running:
        usages = [
            running.chunks("/v1/messages?beta=true", **claude_code)[-2]["usage"],
            running.chunks("/v1/responses", **codex)[-1]["response"]["usage"],
            running.chunks(CHAT, **opencode)[-1]["usage"],
        ]
    assert all(max(filter(lambda value: isinstance(value, int), usage.values())) > 10_000 for usage in usages)


@torch.no_grad()
def test_echo_scores_a_batch_of_prompts_as_transformers_does(server):
    text = "The keeper wound the clockwork at dusk. " * 32
    long = server.ok("/tokenize", prompt=text)["tokens"]
    assert long == AutoTokenizer.from_pretrained(SMOL)(text).input_ids
    assert server.ok("/detokenize", tokens=long)["prompt"] == text
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"
    body = {"prompt": [long, long[:5], long[:1]], "echo": True, "logprobs": 1, "temperature": 0}
    choices = server.ok(TEXT, **body, max_tokens=1)["choices"]
    first, second, third = (choice["logprobs"]["token_logprobs"] for choice in choices)
    assert (len(first), len(second), len(third), first[0]) == (len(long) + 1, 6, 2, None)
    assert first[:5] == second[:5] and choices[0]["text"].startswith(text)
    truth = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(torch.tensor([long])).logits[
        0, :-1
    ]
    assert first[1:-1] == pytest.approx(truth.log_softmax(-1)[range(len(truth)), long[1:]].tolist(), abs=0.2)
    chunks = server.chunks(TEXT, **body | {"prompt": long[:5]}, max_tokens=0)
    assert [
        score for chunk in chunks for score in chunk["choices"][0]["logprobs"]["token_logprobs"]
    ] == second[:5]
