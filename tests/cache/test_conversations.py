"""Ten turns of tool use with a real model, replayed as a careless client would, through each protocol."""

import json
import uuid

import pytest

from serving import CHAT, user

pytestmark = pytest.mark.slow

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMA = {"type": "object", "properties": {"y": DIGIT, "x": DIGIT}, "required": ["y", "x"]}


def mangled(arguments):
    return json.dumps(json.loads(arguments), sort_keys=True, separators=(",", ":"))


def chat(server, history, salt):
    tool = {"type": "function", "function": {"name": "move", "parameters": SCHEMA}}
    reply = server.ok(CHAT, messages=history, tools=[tool], tool_choice=tool, cache_salt=salt)
    (call,) = (message := reply["choices"][0]["message"])["tool_calls"]
    call["function"]["arguments"] = mangled(call["function"]["arguments"])
    history += [message, {"role": "tool", "tool_call_id": call["id"], "content": "Moved. Again."}]
    return reply["prefix_cache"], reply["usage"]["completion_tokens"]


def responses(server, history, salt):
    tool = {"type": "function", "name": "move", "parameters": SCHEMA}
    reply = server.ok("/v1/responses", input=history, tools=[tool], tool_choice=tool, cache_salt=salt)
    (call,) = reply["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Moved. Again."}
    history += [call | {"arguments": mangled(call["arguments"])}, result]
    return reply["prefix_cache"], reply["usage"]["output_tokens"]


def messages(server, history, salt):
    tools, choice = [{"name": "move", "input_schema": SCHEMA}], {"type": "tool", "name": "move"}
    reply = server.ok("/v1/messages", messages=history, tools=tools, tool_choice=choice, cache_salt=salt)
    (call,) = reply["content"]
    history.append({"role": "assistant", "content": [call | {"input": dict(sorted(call["input"].items()))}]})
    history += user([{"type": "tool_result", "tool_use_id": call["id"], "content": "Moved. Again."}])
    return reply["prefix_cache"], reply["usage"]["output_tokens"]


@pytest.mark.parametrize("turn", [chat, responses, messages])
def test_no_turn_computes_a_token_of_the_turn_before(server, turn):
    history, salt, known = user("Move about."), uuid.uuid4().hex, 0
    for number in range(10):
        cache, generated = turn(server, history, salt)
        assert (cache["cached_tokens"], cache["miss_reason"]) == (known, None if number else "new_prompt")
        known += cache["computed_tokens"] + generated - 1
