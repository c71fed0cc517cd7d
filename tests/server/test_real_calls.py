"""Released weights make their own calls, and each next turn finds all of the last one in the cache."""

import json

import pytest

from serving import CHAT, function, serve, user

MODELS = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"]
TOOLS = [function("get_weather", {"city": {"type": "string"}})]


@pytest.mark.large
@pytest.mark.parametrize("model", MODELS)
def test_it_calls_unforced_and_answers_from_the_result(model):
    with serve(model, "--quantize", "int8", "--kv-cache-tokens", 2048, "--device", "cpu") as server:
        server.http.timeout = 1200
        ask = {"tools": TOOLS, "temperature": 0, "max_tokens": 200, "reasoning_effort": "none"}
        question = user("What is the weather in Oslo?")
        first = server.ok(CHAT, messages=question, **ask)
        message = first["choices"][0]["message"]
        (call,) = message["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call["id"], "content": '{"temperature": 17}'}
        second = server.ok(CHAT, messages=[*question, message, result], **ask)
    assert "17" in second["choices"][0]["message"]["content"]
    assert second["prefix_cache"]["cached_tokens"] == first["usage"]["total_tokens"] - 1
