"""Schemas in other dialects. jsonschema and llguidance must both read the rewritten one as it was meant."""

import json
import time
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator as Validator
from llguidance import LLMatcher, LLTokenizer

from serving import CHAT, user
from tokenloom.errors import RequestError
from tokenloom.text.dialects import standard
from tokenloom.text.schemas import close_objects, require_small

BYTES = LLTokenizer("byte")
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties}


def matching(pattern):
    return TEXT | {"pattern": pattern}


def grammar_allows(schema, value):
    matcher = LLMatcher(BYTES, "start: %json " + json.dumps(schema), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    text = list(json.dumps(value, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


# A schema, values that its author meant to allow, and values that they didn't.
MEANINGS = [
    (TEXT | {"nullable": True}, ["a", None], [1]),
    (WHOLE | {"minimum": 0, "maximum": 2**64 - 1}, [0, 2**60], [-1]),
    ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1}, [-0.5], [2]),
    (TEXT | {"nullable": "false"}, ["a"], [None]),
    (TEXT | {"enum": ["a"], "x-nullable": True}, ["a", None], ["b"]),
    ({"allOf": [{"$ref": "#/$defs/n"}], "nullable": True, "$defs": {"n": WHOLE}}, [1, None], ["a"]),
    (
        WHOLE | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False},
        [2, 3],
        [1, 4],
    ),
    ({"type": "NUMBER", "minimum": "-1.5", "maximum": "2", "exclusiveMaximum": "true"}, [-1.5, 1], [-2, 2]),
    ({"type": "ARRAY", "items": "str", "min_items": "1", "maxItems": 2.0}, [["a"]], [[], [1], ["a"] * 3]),
    ({"any_of": [{"type": "STRING", "enum": None}, WHOLE], "type": None, "items": None}, ["a", 1], [None]),
    ({"ref": "#/defs/a b", "defs": {"a b": {"type": "BOOLEAN"}}}, [True], [1]),
    ({"$ref": "#/components/schemas/N", "components": {"schemas": {"N": {"type": "long"}}}}, [1], ["1"]),
    ({"items": [TEXT, {"type": "int"}], "additionalItems": False}, [["a", 1]], [[1], ["a", 1, 1]]),
    (
        {"$schema": "http://json-schema.org/draft-07/schema#"}
        | record(pair={"items": [TEXT, WHOLE]}, again={"$ref": "#/properties/pair/items/1"}),
        [{"again": 1}],
        [{"again": "a"}],
    ),
    (record(a=TEXT | {"required": True}, b=TEXT | {"required": False}), [{"a": ""}], [{}, {"b": ""}]),
    (record(a=record(b="int") | {"required": "true"}), [{"a": {"b": 1}}], [{}, {"a": {"b": ""}}]),
    (record(a=None) | {"required": "a", "additionalProperties": "false"}, [{"a": 1}], [{}, {"a": 1, "b": 1}]),
    ({"type": "dict", "properties": [], "required": None}, [{}, {"a": 1}], [[]]),
    ({"type": "int32"}, [-1], [1.5, "1"]),
    ({"type": "uint8"}, [0], [-1]),
    ({"type": "VARCHAR(255)"}, ["1"], [1]),
    ({"type": ["float", "double", None]}, [1.5, None], ["1"]),
    ({"type": "any"}, [1, "a", None, {}], []),
    ({"type": "str, optional"}, ["a"], [1]),
    ({"type": "Optional[List[str]]"}, [None, ["a"]], [[1], "a"]),
    ({"type": "dict[str, int | None]"}, [{"a": 1, "b": None}], [{"a": "1"}]),
    ({"type": "tuple[int, str]"}, [[1, "a"]], [[1], ["a", 1]]),
    ({"type": "Tuple[float, ...]"}, [[], [1.5] * 3], [["a"]]),
    ({"type": "(string | number)[]"}, [["a", 1]], [[None], "a"]),
    ({"type": "Array<Order>"}, [[{}, 1]], [{}]),
    ({"type": "array", "items": TEXT, "enum": ["a", "b"]}, [["b", "a"]], [["c"], "a"]),
    (TEXT | {"format": "binary"}, ["a"], [1]),
    ({"type": "number", "format": "double"}, [1.5], ["a"]),
    ({"propertyNames": TEXT, "additionalProperties": WHOLE, "uniqueItems": False}, [{"a": 1}], [{"a": ""}]),
    ({"anyOf": [{"not": {}}, TEXT]}, ["a"], [1]),
    (
        {"oneOf": [record(pet={"const": "cat"}), record(pet={"const": "dog"})], "discriminator": {}},
        [{"pet": "dog"}],
        [{"pet": "eel"}],
    ),
    (matching(r"\Aa{,2}\Z"), ["", "aa"], ["aaa"]),
    (matching(r"^\<{a}\>\é\/\\Z$"), ["<{a}>é/\\Z"], ["a"]),
    (matching(r"^[[&&a-\d]+$"), ["[&a-1"], ["b"]),
    (matching(r"^[^]\cJ[\b]$"), ["\n\n\b"], ["\n\nb"]),
    (matching(r"^[^]a]$"), ["b"], ["]", "a"]),
    (matching(r"^[\ud83d\ude00-\ud83d\ude02]\040$"), ["😁 "], ["a "]),
    (matching("/^ab$/i"), ["aB"], ["/ab/"]),
    ({"patternProperties": {r"^a\Z": "int"}, "additionalProperties": False}, [{"a": 1}], [{"a": ""}]),
]


@pytest.mark.parametrize(("schema", "allowed", "barred"), MEANINGS, ids=[json.dumps(m[0]) for m in MEANINGS])
def test_a_schema_means_what_its_author_meant(schema, allowed, barred):
    sent = deepcopy(schema)
    rewritten = standard(schema)
    assert schema == sent and standard(rewritten) == rewritten
    Validator.check_schema(rewritten)
    for value in allowed + barred:
        expected = any(value is each for each in allowed)
        assert Validator(rewritten).is_valid(value) == grammar_allows(rewritten, value) == expected, value


LOOKALIKE = {"type": "int", "nullable": True, "minimum": "1", "format": None, "$ref": "#/items/0"}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [LOOKALIKE, None], "const": None, "default": LOOKALIKE, "examples": [LOOKALIKE]},
        record(nullable=TEXT, type=TEXT, required=TEXT, min_items=TEXT, format=TEXT, ref=TEXT, items=TEXT),
        {"type": ["string", "null"], "format": "date", "exclusiveMinimum": 0, "uniqueItems": True},
        {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#name"},
        matching(r"^\p{L}{2,3}[[:alpha:]\]a-z-]\u{1F600}\u00e9\b(?=a)\1$"),
        matching("^[a-z&&[^b]]$"),
        matching("/usr/"),
        {"type": ["date"] * 9, "items": {"type": f"tuple[{'int,' * 9}]"}},
        {"type": "sting", "minimum": "few", "properties": {"a": 7}},
    ],
)
def test_data_and_what_is_standard_or_unreadable_are_left_alone(schema):
    assert standard(schema) == schema


KEYS = """type items prefixItems additionalItems properties required nullable enum anyOf any_of oneOf not $ref
    ref defs $defs minimum exclusiveMinimum minItems format pattern patternProperties additionalProperties
    discriminator components schemas $schema"""
WORDS = "int array object true 1 1e9 # #/items/0 #/defs/type list[int]? date|uint tuple[] dict[] url type"
PATTERNS = st.text(r"\[]^{},&~-/$0cZbdu1:é<", max_size=12)
ANY_JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 2.0, float("inf"), *WORDS.split()]) | PATTERNS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=20,
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(ANY_JSON)
def test_any_json_is_taken_and_a_second_pass_changes_nothing(schema):
    once = standard(schema)
    assert standard(once) == once


def test_long_and_deep_schemas_take_linear_time():
    size, deep = 20_000, TEXT
    for _ in range(size):
        deep = {"items": [deep]}
    wide = {"items": [{"$ref": f"#/items/{at}"} for at in range(size)]}
    texts = ["{" + piece * 5 * size for piece in ("[", "[^]", "1", "\\p{", "list[", "/^$/", "[[:a")]
    start = time.process_time()
    assert "prefixItems" in standard(deep)
    assert standard(wide)["prefixItems"][-1] == {"$ref": f"#/prefixItems/{size - 1}"}
    standard({"anyOf": [{"pattern": text, "type": text, "minimum": text} for text in texts]})
    assert time.process_time() - start < 10


def test_parts_count_towards_the_limits_wherever_a_dialect_puts_them():
    many = [TEXT] * 11_000
    for schema in ({"items": many[:6000]}, {"any_of": many}, {"$ref": "#/elsewhere/0", "elsewhere": many}):
        with pytest.raises(RequestError, match=r"parts|objects"):
            require_small(schema, "schema")


def test_empty_properties_mean_no_arguments_at_the_top_and_any_keys_further_in():
    nested, bare = record(settings=record()), record()
    referring = {"$ref": "#/$defs/none", "$defs": {"none": record()}}
    for schema in (nested, bare, referring):
        close_objects(schema)
        assert grammar_allows(schema, {}) and not grammar_allows(schema, {"colour": "red"})
    assert grammar_allows(nested, {"settings": {"colour": "red"}})


@pytest.mark.parametrize("strict", [False, True])
def test_the_server_holds_calls_and_answers_to_what_a_schema_meant(family, strict):
    server, meant = family("hermes"), {"note": None, "count": 3, "settings": {"colour": "red"}}
    count = {"type": "int32", "minimum": "3", "maximum": "3", "required": True}
    schema = record(note={"type": "STRING", "nullable": True}, count=count, settings=record()) | {
        "type": "dict"
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
    form = {"type": "json_schema", "json_schema": {"name": "r", "schema": schema, "strict": strict}}

    def reply(text, **body):
        server.script.text = text
        return server.ok(CHAT, messages=user("Hi"), max_tokens=200, seed=1, **body)["choices"][0]["message"]

    def arguments(value):
        text = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': value})}\n</tool_call>"
        calls = reply(text, tools=[tool], parallel_tool_calls=False)["tool_calls"]
        return json.loads(calls[0]["function"]["arguments"])

    assert arguments(meant) == json.loads(reply(json.dumps(meant), response_format=form)["content"]) == meant
    assert arguments({"note": "a", "settings": {}, "count": "7"})["count"] == 3
