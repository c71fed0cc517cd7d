"""Grammars on a real model, which is small enough to try every wrong thing."""

import json
import re

import jsonschema
import pytest

from serving import CHAT, TEXT, function, serve, together, user

pytestmark = pytest.mark.slow

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -5, "maximum": 99}
PAIR = {"type": "object", "properties": {"b": SMALL, "a": {"type": "boolean"}}, "required": ["a"]}
PROPERTIES = [
    {"inner": PAIR},
    {"größe": {"enum": ["klein", "groß", "🦊", None, 3]}},
    {"all": {"type": "array", "items": WORD, "minItems": 1, "maxItems": 2}},
    {"either": {"anyOf": [PAIR, {"type": "null"}, {"type": "string", "pattern": "^[a-c]{2}\\d$"}]}},
    {'quote"d': WORD, "ratio": {"type": "number", "enum": [0.5, 1]}},
]


def schema_format(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "r", "strict": strict, "schema": schema}}


def test_every_delivered_call_validates_at_temperature_one(server):
    def call(seed):
        tool = function("act", PROPERTIES[seed % 5])
        body = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False, "temperature": 1}
        (found,) = server.ok(CHAT, messages=user("Act."), seed=seed, **body)["choices"][0]["message"][
            "tool_calls"
        ]
        arguments = found["function"]["arguments"]
        jsonschema.validate(json.loads(arguments), tool["function"]["parameters"])
        return arguments

    found = [
        text
        for start in range(0, 100, 25)
        for text in together(*[lambda s=start + n: call(s) for n in range(25)])
    ]
    assert len(set(found)) > 30
    assert all(
        text == json.dumps(json.loads(text), ensure_ascii=False) for text in found if "\\u" not in text
    )


def test_speculation_changes_nothing_and_forced_guesses_pass(server):
    schema = function("f", {"the first long key": WORD, "the second long key": PAIR})["function"][
        "parameters"
    ]
    body = {
        "messages": user("Fill it in."),
        "response_format": schema_format(schema),
        "logprobs": True,
        "seed": 3,
    }
    plain = server.ok(CHAT, **body, speculate=False)
    guessed = server.ok(CHAT, **body, prediction={"content": '{"the first long key": "a", "the second": 1}'})
    assert guessed["choices"] == plain["choices"]
    counts = server.http.get("/v1/stats").json()["acceptance"]["grammar"]
    assert counts["accepted"] == counts["drafted"] != [0] * len(counts["drafted"])


def test_regex_and_json_object(server):
    pattern = r"\d{3}/[a-z]{2}é"
    assert re.fullmatch(pattern, server.ok(TEXT, prompt="Code:", guided_regex=pattern)["choices"][0]["text"])
    body = {"messages": user("Hi"), "response_format": {"type": "json_object"}, "logit_bias": {"109": 100}}
    assert server.ok(CHAT, **body, max_tokens=2)["choices"][0]["message"]["content"].startswith("{")
    assert server.refusal(TEXT, prompt="a", guided_regex="(")["param"] == "guided_regex"


def test_a_schema_cannot_ask_for_whitespace(server):
    schema = PAIR | {"x-guidance": {"whitespace_flexible": True}}
    reply = server.ok(
        CHAT, messages=user("Hi"), response_format=schema_format(schema), logit_bias={"198": 100}
    )
    assert "\n" not in reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "bad",
    [
        {"type": "array", "items": SMALL, "uniqueItems": True, "maxItems": 1},
        {"type": "string", "pattern": "^[a-"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "http://127.0.0.1:1/schema"},
        {"type": "sting"},
        {"type": "integer", "minimum": 3, "maximum": 1},
        7,
    ],
)
def test_a_bad_part_is_located_if_strict_and_loosened_if_not(server, bad):
    properties = {"good": {"const": 5}, "odd": bad}
    body = {"messages": user("Act."), "tool_choice": "required"}
    error = server.refusal(CHAT, **body, tools=[function("act", properties, strict=True)])
    assert error["param"] == "tools[0].function.parameters.properties.odd"
    chunks = server.chunks(CHAT, **body, tools=[function("act", properties)], max_tokens=32, tool_stream=True)
    deltas = [choice["delta"] for chunk in chunks for choice in chunk.get("choices", ())]
    pieces = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert "".join(pieces).startswith('{"good": 5, "odd":')


def answer(server, schema, **more):
    body = {"messages": user("Hi"), "temperature": 1, "seed": 1, "max_tokens": 200} | more
    reply = server.ok(CHAT, response_format=schema_format(schema, strict=False), **body)
    return reply["choices"][0]["message"]["content"]


def test_loosening_drops_only_the_bad_keywords_however_many(server):
    word = WORD | {"maxLength": 2, "pattern": "^(?=a)"}
    number = {"type": "integer", "enum": [4], "minimum": -(2**63), "maximum": 2**63 - 1}
    for part, kept in ((word, WORD), (number, {"const": 4})):
        schema = function("f", dict.fromkeys("abcdefghijkl", part))["function"]["parameters"]
        expected = function("f", dict.fromkeys("abcdefghijkl", kept))["function"]["parameters"]
        jsonschema.validate(json.loads(answer(server, schema)), expected)
    jsonschema.validate(json.loads(answer(server, word)), WORD)


def test_a_part_is_not_blamed_for_referring_to_its_sibling(server):
    properties = {"a": SMALL, "b": {"$ref": "#/properties/a"}, "c": {"not": SMALL}}
    error = server.refusal(CHAT, messages=user("Hi"), tools=[function("act", properties, strict=True)])
    assert error["param"].endswith("properties.c")


def test_what_nothing_can_satisfy_is_refused_before_it_starts(server):
    def linked(link):
        return function("f", {"value": SMALL, "next": link})["function"]["parameters"]

    again, body = {"$ref": "#"}, {"messages": user("Hi"), "max_tokens": 20}
    for schema in (again, linked(again), linked({"type": "array", "items": again, "minItems": 1})):
        assert (
            "no value could end"
            in server.refusal(CHAT, **body, response_format=schema_format(schema))["message"]
        )
        assert answer(server, schema, max_tokens=20)
    for link in ({"anyOf": [again, {"type": "null"}]}, {"type": "array", "items": again}):
        server.ok(CHAT, **body, response_format=schema_format(linked(link)))
    assert "nothing matches" in server.refusal(TEXT, prompt="a", guided_regex=r"a[^\s\S]")["message"]


def test_a_begun_answer_is_finished_in_the_format(server):
    def begun(text):
        messages = [*user("Hi"), {"role": "assistant", "content": text}]
        return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}

    for text in ("{", '{"b": 1', '{"a": true}'):
        jsonschema.validate(json.loads(text + answer(server, PAIR, **begun(text))), PAIR)
    assert server.refusal(CHAT, **begun("Sure:"), response_format=schema_format(PAIR))["param"] == "messages"


@pytest.mark.parametrize(
    ("path", "field", "value", "param"),
    [
        (CHAT, "response_format", {"json_schema": {"schema": PAIR}}, "response_format.type"),
        ("/v1/responses", "response_format", {"type": "json_object"}, "response_format"),
        ("/v1/messages", "response_format", {"type": "json_object"}, "response_format"),
        ("/v1/messages", "guided_regex", "a", "guided_regex"),
    ],
)
def test_a_format_in_another_servers_spelling_is_never_ignored(server, path, field, value, param):
    assert param in server.refusal(path, messages=user("Hi"), input="Hi", **{field: value})["message"]


def test_an_end_token_that_has_no_logit_is_passed_over(tiny):
    with serve(tiny("llama", eos_token_id=[2, 10**8])) as server:
        form = schema_format({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]})
        reply = server.ok(CHAT, messages=user("Hi"), response_format=form, ignore_eos=True, temperature=0)
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1}
