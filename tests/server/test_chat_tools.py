"""Streamed calls, custom tools and the older functions in chat completions, from a scripted model."""

import json
from dataclasses import replace

import openai
import pytest

from serving import CHAT, function, serve_here, user
from tokenloom.protocols.custom_tools import InputReader

WRITE = function("write", {"text": {"type": "string"}})
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Patch a file."}}
TEXT = 'a "b" {c} \\ é🦉\n'


def call(name, **arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.fixture
def model(family):
    return family("hermes")


@pytest.fixture
def chat(model):
    with openai.OpenAI(base_url=f"{model.url}/v1", api_key="none", max_retries=0) as client:
        yield client.chat.completions


def asking(**more):
    return {"model": "any", "messages": user("Go."), "max_tokens": 300, "seed": 1} | more


def pieces_in(chunks):
    choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
    return [piece for choice in choices for piece in choice["delta"].get("tool_calls", [])]


def prompt_of(model, messages, **more):
    return model.ok("/detokenize", **model.ok("/tokenize", messages=messages, **more))["prompt"]


def test_arguments_stream_only_when_asked_for_and_the_sdk_joins_them(model, chat):
    model.script.text = call("write", text=TEXT) + "\n" + call("write", text="d")
    assert len(pieces_in(model.chunks(CHAT, **asking(tools=[WRITE])))) == 2
    pieces = pieces_in(model.chunks(CHAT, **asking(tools=[WRITE], tool_stream=True)))
    assert len(pieces) > 10
    assert [piece["index"] for piece in pieces if "id" in piece] == [0, 1]
    assert sum("name" in piece["function"] for piece in pieces) == 2
    with chat.stream(**asking(tools=[WRITE]), extra_body={"tool_stream": True}) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls]
    assert calls == [("write", {"text": TEXT}), ("write", {"text": "d"})]
    assert choice.finish_reason == "tool_calls"


def test_the_servers_option_streams_calls_unless_a_request_declines(model, monkeypatch):
    monkeypatch.setattr(model.service, "jobs", replace(model.service.jobs, tool_stream=True))
    model.script.text = call("write", text=TEXT)
    with serve_here(model.service) as eager:
        assert len(pieces_in(eager.chunks(CHAT, **asking(tools=[WRITE])))) > 5
        assert len(pieces_in(eager.chunks(CHAT, **asking(tools=[WRITE], tool_stream=False)))) == 1


def test_wherever_a_limit_cuts_a_streamed_call_it_can_be_neither_parsed_nor_finished(model):
    model.script.text, endings = call("write", text="{}"), set()
    length = model.ok(CHAT, **asking(tools=[WRITE]))["usage"]["completion_tokens"]
    for cap in range(length - 20, length):
        chunks = model.chunks(CHAT, **asking(tools=[WRITE], tool_stream=True, max_tokens=cap))
        pieces = pieces_in(chunks)
        sent = "".join(piece["function"]["arguments"] for piece in pieces)
        reasons = [
            c["finish_reason"] for each in chunks for c in each.get("choices", []) if c["finish_reason"]
        ]
        whole = model.ok(CHAT, **asking(tools=[WRITE], max_tokens=cap))["choices"][0]["message"]
        if pieces and "tool_calls" not in whole:
            assert sent and not sent.endswith("}")
            assert (reasons, chunks[-1]["error"]["code"]) == ([], "tool_call_cut_off")
        else:
            assert (reasons, sent) == (["length"], '{"text": "{}"}' * bool(pieces))
        endings.update(reasons or ["error"])
    assert endings == {"length", "error"}


def test_a_call_that_fills_the_context_tells_the_client_to_compact(model, chat):
    model.script.text = call("write", text="z" * 200)
    room = model.service.context - model.ok("/tokenize", messages=user("z"), tools=[WRITE])["count"]
    ask = asking(messages=user("z" * (room - 80)), tools=[WRITE], stream=True)
    with pytest.raises(openai.APIError, match=f"maximum context length is {model.service.context} tokens"):
        list(chat.create(**ask, extra_body={"tool_stream": True}))


def test_a_custom_tool_gets_free_text_whole_or_streamed_and_replays_from_the_cache(model, chat):
    model.script.text = call("patch", input=TEXT)
    ask = asking(tools=[WRITE, PATCH], tool_choice={"type": "custom", "custom": {"name": "patch"}})
    first = chat.create(**ask)
    (made,) = first.choices[0].message.tool_calls
    assert (made.type, made.custom.name, made.custom.input) == ("custom", "patch", TEXT)
    pieces = pieces_in(model.chunks(CHAT, **ask, tool_stream=True))
    assert len(pieces) > 5
    assert "".join(piece["custom"]["input"] for piece in pieces) == TEXT
    result = {"role": "tool", "tool_call_id": made.id, "content": "Done."}
    history = [*ask["messages"], first.choices[0].message, result]
    second = chat.create(**ask | {"messages": history, "max_tokens": 1})
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_custom_tools_regex_is_enforced_and_its_lark_grammar_is_shown(model):
    def tools(syntax, definition):
        form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
        return [{"type": "custom", "custom": {"name": "patch", "format": form}}]

    model.script.text = call("patch", input="no")
    reply = model.ok(CHAT, **asking(tools=tools("regex", "[7-9]{3}|4"), tool_choice="required"))
    assert reply["choices"][0]["message"]["tool_calls"][0]["custom"]["input"].isdigit()
    assert "start: WORD" in prompt_of(model, user("Go."), tools=tools("lark", "start: WORD"))
    assert model.refusal(CHAT, **asking(tools=tools("regex", "(")))["param"].startswith(
        "tools[0].custom.format"
    )


@pytest.mark.parametrize("ascii_only", [True, False])
def test_a_custom_tools_input_is_read_however_its_escapes_are_cut(ascii_only):
    text = TEXT + "\ud83e!\\u"
    arguments = json.dumps({"input": text}, ensure_ascii=ascii_only)
    for size in (1, 2, 5, 99):
        reader = InputReader()
        assert (
            "".join(reader.feed(arguments[at : at + size]) for at in range(0, len(arguments), size)) == text
        )


def test_older_functions_get_one_function_call_and_their_history_is_read(model, chat):
    model.script.text = call("write", text="a") + "\n" + call("write", text="b")
    ask = asking(functions=[WRITE["function"]])
    with chat.stream(**ask, extra_body={"tool_stream": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (chat.create(**ask), chat.create(**ask, function_call={"name": "write"}), streamed):
        (choice,) = reply.choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
        assert choice.message.function_call.to_dict() == {"name": "write", "arguments": '{"text": "a"}'}
    assert chat.create(**ask, function_call="none").choices[0].message.function_call is None
    assert model.refusal(CHAT, **ask, function_call={"name": "read"})["param"] == "function_call"

    made = {"name": "write", "arguments": '{"text": "a"}'}
    older = [
        {"role": "assistant", "function_call": made},
        {"role": "function", "name": "write", "content": "Ok"},
    ]
    newer = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": made}]},
        {"role": "tool", "tool_call_id": "1", "content": "Ok"},
    ]
    as_functions = prompt_of(model, user("Go.") + older, functions=ask["functions"])
    assert as_functions == prompt_of(model, user("Go.") + newer, tools=[WRITE])
