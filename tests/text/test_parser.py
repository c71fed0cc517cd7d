import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom.text.conversation import Rules, Tool
from tokenloom.text.formats.calls import NATIVE, SUPPLIED
from tokenloom.text.layout import Layout
from tokenloom.text.reply.parser import ReplyParser
from tokenloom.text.schemas import in_schema_order

AWKWARD = ["a", " ", "\n", '"', "\\", "{", "}", "<", "<t", "</tool_call>", "[", "é🦊", "EN", "D", "</th"]
TEXT = st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)
ARGUMENTS = st.dictionaries(
    TEXT.filter(lambda key: ">\n" not in key),  # which no key in Qwen's XML can hold
    st.lists(
        st.recursive(
            TEXT | st.just("<tool_call>"),
            lambda inner: st.dictionaries(TEXT, inner, max_size=2),
            max_leaves=3,
        ),
        max_size=1,
    ),
    max_size=2,
)
FORMATS = st.sampled_from([*NATIVE, SUPPLIED])


def parse(layout, pieces, stops=(), cut_off=False):
    parser = ReplyParser(layout, stops)
    for piece in pieces:
        parser.feed(piece)
    parser.end(cut_off)
    calls = [(call.name, json.loads(call.arguments)) for call in parser.parts.calls]
    return parser.parts.reasoning, parser.parts.text, calls, parser.stop_string


@settings(max_examples=500)
@given(FORMATS, st.none() | TEXT, TEXT, st.lists(ARGUMENTS, max_size=2), st.data())
def test_the_parts_are_the_same_however_the_text_is_split_or_cut_short(form, thought, text, arguments, data):
    layout = Layout("optional", Rules(), form, (Tool("f{", "", {"additionalProperties": {"type": "array"}}),))
    calls = [("f{", each) for each in arguments][: 2 if form.between else 1]
    text = text if form.follows_text or not calls else ""
    reply = "" if thought is None else f"<think>\n{thought}\n</think>\n\n"
    reply += text + (form.write(calls) if calls else "")
    reasoning, _, found, _ = parse(layout, [reply])
    assert (reasoning.strip("\n"), found) == ((thought or "").strip("\n"), calls)

    end = data.draw(st.just(len(reply)) | st.integers(0, len(reply)))
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, end)))), end]
    for stops in ((), ("END",)):
        whole = parse(layout, [reply[:end]], stops, end < len(reply))
        assert parse(layout, reply[:end], stops, end < len(reply)) == whole
        assert (
            parse(layout, map(reply.__getitem__, map(slice, cuts, cuts[1:])), stops, end < len(reply))
            == whole
        )
        assert whole[2] == calls[: len(whole[2])]
        assert "</tool_call>" not in "".join(form.marks) or "tool_call>" not in whole[1]


def test_keys_follow_the_schema_through_references_and_branches():
    point = {"properties": {"y": {}, "x": {}}}
    branches = [
        {"properties": {"a": {}, "k": {}}},
        {"properties": {"k": {}, "a": {}, "p": {"$ref": "#/$defs/P"}}},
    ]
    schema = {
        "$defs": {"P": point},
        "properties": {"z": {"items": {"anyOf": branches}}, "self": {"$ref": "#"}},
    }
    value = {"b": 0, "a": 0, "self": {"self": 1, "z": []}, "z": [{"p": {"x": 1, "y": 2}, "a": 1, "k": 2}]}
    ordered = {"z": [{"k": 2, "a": 1, "p": {"y": 2, "x": 1}}], "self": {"z": [], "self": 1}, "a": 0, "b": 0}
    assert json.dumps(in_schema_order(value, [schema], schema)) == json.dumps(ordered)
