"""The grammar and the parser agree on each family's calls, and what they make of them fits the schema."""

import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replies import DIGIT, STRING, family_of, parse, record
from scripted import TEMPLATES
from tokenloom import RequestError
from tokenloom.text.conversation import Output

FAMILIES = [name for name in TEMPLATES if name != "gemma2"]
RAW = ["qwen3.5", "glm", "gemma4"]
WEATHER = {"sky": record(["zip"], zip=STRING, days=DIGIT, wet={"type": "boolean"}), "sky_map": record()}
ASKED = [("sky", {"zip": "0150", "days": 2, "wet": True})]
JSON = '{"zip": "0150", "days": 2, "wet": true}'
XML = "<function=sky>\n<parameter=zip>\n0150\n</parameter>\n<parameter=days>\n2\n</parameter>\n<parameter=wet>\nTrue\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GLM = "<arg_key>zip</arg_key><arg_value>0150</arg_value><arg_key>days</arg_key><arg_value>2</arg_value><arg_key>wet</arg_key><arg_value>true</arg_value>"  # noqa: E501
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
SPELLINGS = [
    (
        "hermes",
        f'<think>\nHm.\n</think>\n\nOh.\n<tool_call>\n{{"name": "sky", "arguments": {JSON}}}\n</tool_call>',
        "Hm.",
        "Oh.",
    ),
    ("qwen3.5", f"<think>\nHm.\n</think>\n\nOh.\n\n<tool_call>\n{XML}", "Hm.", "Oh."),
    ("qwen3.5", f"<tool_call>\n{XML}\n", "", ""),
    ("harmony", f"{ANALYSIS * 2} to=functions.sky<|message|>{JSON}", "Hm.Hm.", ""),
    ("qwen3.5", f"Oh.\n{XML.replace('True', 'true')}", "", "Oh."),
    ("glm", f"\n<think>Hm.</think>Oh.<tool_call>sky{GLM}</tool_call>", "Hm.", "Oh."),
    (
        "gemma4",
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:sky{days:2,wet:true,zip:<|"|>0150<|"|>}<tool_call|>',
        "Hm.",
        "",
    ),
    ("mistral", f'Oh.[TOOL_CALLS][{{"name": "sky", "arguments": {JSON}}}]', "", "Oh."),
    ("mistral", f'[TOOL_CALLS][{{"name": "sky", "arguments": {JSON}, "id": "abcDEF123"}}]', "", ""),
    ("ministral", f"[THINK]Hm.[/THINK]Oh.[TOOL_CALLS]sky[ARGS]{JSON}", "Hm.", "Oh."),
    ("ministral", f"[TOOL_CALLS]sky[CALL_ID]abcDEF123[ARGS]{JSON}", "", ""),
    ("granite3", f'<|tool_call|>[{{"name": "sky", "arguments": {JSON}}}]', "", ""),
    ("granite3", f'<tool_call>[{{"name": "sky", "arguments": {JSON}}}]', "", ""),
    ("llama3", f'{{"name": "sky", "parameters": {JSON}}}', "", ""),
    ("llama3", f'<|python_tag|>{{"type": "function", "name": "sky", "parameters": {JSON}}}', "", ""),
    ("llama3", f'Oh.\n<|python_tag|>{{"name": "sky", "parameters": {JSON}}}', "", "Oh."),
    ("llama3", "\n" + json.dumps({"name": "sky", "parameters": ASKED[0][1]}, indent=4), "", ""),
    ("harmony", f"{ANALYSIS} to=functions.sky<|channel|>commentary json<|message|>{JSON}", "Hm.", ""),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>Oh.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{JSON.replace(' ', '')}",
        "Hm.",
        "Oh.",
    ),
]


@pytest.mark.parametrize(("name", "reply", "reasoning", "text"), SPELLINGS)
def test_a_call_is_read_as_its_model_spells_it(name, reply, reasoning, text):
    assert family_of(name).read(reply, WEATHER) == (reasoning, text, ASKED)
    assert family_of(name).read(reply.replace("2", "22").replace("1223", "123"), WEATHER) is None
    assert family_of(name).read(reply, WEATHER, calls="none") is None


@pytest.mark.parametrize("answer", ['{"name": "Ada", "age": 36}', '{"name": "sky"}', " \n", "{"])
def test_llamas_answer_may_start_as_a_call_does(answer):
    assert family_of("llama3").read(answer, WEATHER) == ("", answer, [])


def test_a_harmony_answer_comes_out_of_its_channel():
    final = "<|channel|>final<|message|>"
    assert family_of("harmony").read(f"{ANALYSIS}{final}Yes.", {}) == ("Hm.", "Yes.", [])
    unusual = f"{ANALYSIS * 2}<|channel|>final <|constrain|>json<|message|>{{}}"
    assert parse(family_of("harmony").start({})[0], unusual) == ("Hm.Hm.", "{}", [])
    twice = f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{final}Yes."
    assert family_of("harmony").read(twice, WEATHER) == ("", "Wait.\n\nYes.", [])


@pytest.mark.parametrize("name", FAMILIES)
def test_optional_arguments_come_in_any_order_but_once_and_required_ones_always(name):
    family = family_of(name)
    for keys in (
        ["wet", "zip", "days"],
        ["zip", "wet", "days"],
        ["days", "zip"],
        ["zip"],
        ["wet", "days"],
        ["zip", "wet", "wet"],
    ):
        notation, wanted = family.form.notation, {key: ASKED[0][1][key] for key in keys}
        members = (
            notation.write({key: wanted[key]}).removeprefix(notation.opening).removesuffix(notation.closing)
            for key in keys
        )
        written = notation.opening + notation.separator.join(members) + notation.closing
        reply = family.form.write([("sky", wanted)]).replace(notation.write(wanted), written)
        valid = "zip" in keys and len(wanted) == len(keys)
        assert family.read(reply, WEATHER) == (("", "", [("sky", wanted)]) if valid else None)


AWKWARD = [
    "a",
    " ",
    "\n",
    '"',
    "\\",
    "{",
    "}",
    "[",
    "1",
    "null",
    "é🦊",
    ":",
    ",",
    "<",
    "<tool_call>",
    "</tool_call>",
]
AWKWARD += ["<think>", "</function>", "x</parameter>", "<arg_key>", "<tool_call|>", "[ARGS]"]
TEXT = st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)
NESTED = st.recursive(
    TEXT | st.integers(-5, 5) | st.booleans() | st.none() | st.just(0.5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["k", "x:y", "é"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=40)
@given(text=TEXT, items=st.lists(NESTED, max_size=2))
def test_values_may_hold_markup_quotes_and_newlines(name, text, items):
    family, calls = family_of(name), [("f", {"text": text, "items": items}), ("f_2", {})]
    calls = calls if family.form.between else calls[:1]
    schemas = {"f": record(["text"], text=STRING, items={"type": "array"}), "f_2": record()}
    assert family.read(family.form.write(calls), schemas) == ("", "", calls)


@pytest.mark.parametrize("name", ["qwen3.5", "glm"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, '{"a": 1}', '{"a": 1}'),
        ({"type": "number"}, "12.5", 12.5),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"type": ["string", "integer"]}, "0150", "0150"),
        ({"anyOf": [STRING, DIGIT]}, "7", 7),
        ({"anyOf": [STRING, DIGIT]}, "77", "77"),
        ({"anyOf": [STRING, {"type": "array"}]}, '["</arg_value>"]', ["</arg_value>"]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        (
            {"const": "a\n</parameter>\n</arg_value>b"},
            "a\n</parameter>\n</arg_value>b",
            "a\n</parameter>\n</arg_value>b",
        ),
        ({"$ref": "#/$defs/Zip"}, "150", "150"),
        ({}, '{"a": 1}', {"a": 1}),
        ({"anyOf": [STRING, {"type": "number", "multipleOf": 0.1}]}, "0.3", 0.3),
        ({}, "[a note]", "[a note]"),
    ],
)
def test_a_raw_value_takes_its_type_from_the_schema(name, schema, text, value):
    family, schemas = family_of(name), {"f": record(v=schema) | {"$defs": {"Zip": STRING}}}
    assert family.read(family.form.write([("f", {"v": text})]), schemas)[2] == [("f", {"v": value})]


SHORT = STRING | {"maxLength": 3}
NODE = record(["n"], n=DIGIT, next={"$ref": "#/$defs/Node"})
SCHEMAS = [
    record(
        a=STRING | {"minLength": 1, "maxLength": 9}, b=STRING | {"minLength": 3}, c=STRING | {"pattern": "x"}
    ),
    record(a={"allOf": [DIGIT | {"minimum": 5, "maximum": 6}, DIGIT]}, b=SHORT | {"pattern": "^a+$|^b"}),
    record(a=STRING | {"minLength": 2, "maxLength": 4}, b=STRING | {"pattern": r"^[a-c]\d$|^z$"}),
    record(a=STRING | {"format": "date"}, b=STRING | {"format": "uuid"}, c=STRING | {"format": "ipv4"}),
    record([], a={"enum": ["x", "[", 1, None, True, [1], {"k": "v"}]}, b={"type": ["boolean", "null"]}),
    record(
        a={"anyOf": [SHORT, DIGIT, {"type": "null"}, {"type": "array", "items": DIGIT}]}, B={"const": False}
    ),
    record(a={"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3}),
    record(
        a={"type": "array", "prefixItems": [DIGIT, SHORT], "items": False}, b={"type": "array", "maxItems": 0}
    ),
    record(["a"], a={"$ref": "#/$defs/Node"}, b={"$ref": "#/properties/a"}) | {"$defs": {"Node": NODE}},
    record([], a=DIGIT) | {"additionalProperties": {"type": "boolean"}},
    {"type": "object", "anyOf": [record(kind={"const": "a"}, x=DIGIT), record(kind={"const": "b"}, y=SHORT)]},
    {"allOf": [record(a=DIGIT), record(b=SHORT)], "additionalProperties": True},
    record(["z"], **{f"k{at}": {"const": at} for at in range(60)}, z=DIGIT),
    record(["a b"], **{"a b": DIGIT, "x:y": SHORT, "é/": {"type": "number", "minimum": 0.5, "maximum": 2}}),
]


@pytest.mark.parametrize("name", ["hermes", *RAW])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_whatever_the_grammar_allows_fits_the_schema(name, schema):
    generator = random.Random(0)
    calls = [call for _ in range(8) for call in family_of(name).ramble({"f": schema}, generator)]
    assert len(calls) >= 4
    for _, arguments in calls:
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", RAW)
def test_what_only_json_can_enforce_is_refused_if_strict_and_else_let_go(name):
    schemas = {"f": record(a=STRING | {"format": "ipv6"})}
    with pytest.raises(RequestError, match="can't be held to its format"):
        family_of(name).start(schemas, strict=True)
    assert family_of(name).read(family_of(name).form.write([("f", {"a": "?"})]), schemas)


@pytest.mark.parametrize("required", [[], ["zip"]])
def test_a_model_that_spaces_its_own_json_cannot_do_so_for_ever(required):
    for spaces, allowed in ((20, True), (200, False)):
        reply = '{"name": "f", "parameters": {"zip": [1,' + " " * spaces + "2]}}"
        assert (
            bool(family_of("llama3").read(reply, {"f": record(required, zip={"type": "array"})})) == allowed
        )


@pytest.mark.parametrize("name", RAW)
def test_a_raw_string_may_have_a_large_limit(name):
    family, calls = family_of(name), [("f", {"a": "<b>text"})]
    for more in (
        {},
        {"type": ["string", "array"]},
        {"minLength": 2, "pattern": "^[<>a-z]+$"},
        {"minLength": 1},
    ):
        schemas = {"f": record(a=STRING | {"maxLength": 2**31 - 1} | more)}
        assert family.read(family.form.write(calls), schemas, strict=True)[2] == calls


@pytest.mark.parametrize("name", ["hermes", *RAW])
def test_many_arguments_may_share_many_definitions(name):
    links = {f"D{at}": record([], n=DIGIT, next={"$ref": f"#/$defs/D{(at + 1) % 200}"}) for at in range(200)}
    schema = record([], **{f"p{at}": {"$ref": f"#/$defs/D{at}"} for at in range(40)}) | {"$defs": links}
    family, calls = family_of(name), [("f", {"p39": {"next": {"n": 1}}})]
    assert family.read(family.form.write(calls), {"f": schema})[2] == calls


@pytest.mark.parametrize("name", ["qwen3.5", "glm"])
def test_a_unions_tag_decides_the_types_of_the_raw_values_after_it(name):
    schema = {"anyOf": [record(k={"const": "s"}, v=STRING), record(k={"const": "i"}, v=DIGIT)]}
    family, calls = family_of(name), [("f", {"k": "s", "v": "1"}), ("f", {"k": "i", "v": 1})]
    assert family.read(family.form.write(calls), {"f": schema})[2] == calls


def test_beside_an_answer_in_json_llamas_call_is_still_held_to_its_schema():
    output = Output("format", {"type": "object"})
    assert family_of("llama3").read('{"name": "sky", "parameters": {"x": 1}}', WEATHER, output=output) is None
    answer = '{"name": "sky", "arguments": {"x": 1}}'
    assert family_of("llama3").read(answer, WEATHER, output=output) == ("", answer, [])


def test_a_begun_harmony_answer_may_go_on_to_a_call():
    reply = f" there.<|end|><|start|>assistant to=functions.sky<|channel|>commentary json<|message|>{JSON}"
    assert family_of("harmony").read(reply, WEATHER, prefill="Hello") == ("", " there.", ASKED)


@pytest.mark.parametrize("start", ["<think>\n\n</think>\n\n", "</think>\n"])
def test_a_model_that_was_told_not_to_think_leaves_no_tag_in_its_answer(start):
    assert family_of("hermes").read(start + "Yes.", WEATHER, prompt="</think>\n\n") == ("", "Yes.", [])
