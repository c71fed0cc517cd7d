"""The model sees all of an agent's messages, even on templates that would refuse or drop some."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from replies import DIGIT, STRING, family_of, record
from scripted import TEMPLATES
from tokenloom.text.conversation import Conversation, Message, Tool, ToolCall

TOOLS = (Tool("find", "Finds things.", record(["q"], q=STRING, b=DIGIT, a=DIGIT | {"default": 3})),)
ASK = Message("user", "Go.")


def prompt(name, *messages, tools=TOOLS, **more):
    family = family_of(name)
    return family.tokenizer.unguard(family.renderer.render(Conversation(messages, tools, **more)))


def calling(arguments, text="", call_id="1"):
    return Message("assistant", text, (ToolCall(call_id, "find", json.dumps(arguments)),))


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=60)
@given(
    shape=st.lists(
        st.tuples(st.sampled_from(["system", "user", "assistant", "tool"]), st.booleans(), st.integers(0, 2)),
        min_size=1,
        max_size=7,
    ),
    tools=st.sampled_from([TOOLS, ()]),
)
def test_no_message_is_lost_or_refused(name, shape, tools):
    messages, words = [], ["Finds things."] * bool(tools)
    for at, (role, speaks, count) in enumerate(shape):
        said = f"Text{at}." * (speaks or role != "assistant")
        asked = [f"Query{at}{each}." for each in range(count * (role == "assistant"))]
        calls = tuple(ToolCall(query, "find", json.dumps({"q": query})) for query in asked)
        messages.append(Message(role, said, calls, call_id=f"Query{at - 1}{count}."))
        words += [said, *asked]
    text = prompt(name, *messages, tools=tools)
    assert [word for word in words if word and text.count(word) != 1] == []


def test_a_system_prompt_that_the_template_would_drop_stays_where_it_was():
    start = (Message("system", "Be brief."), ASK)
    first, second = (
        prompt("mistral", *start),
        prompt("mistral", *start, calling({"q": "a"}), Message("tool", "b")),
    )
    assert "Be brief." in first and second.startswith(first)


def test_each_result_follows_its_own_call_where_a_message_holds_one():
    calls = tuple(ToolCall(each, "find", json.dumps({"q": f"For {each}"})) for each in "xyz")
    results = [Message("tool", f"From {each}", call_id=each) for each in "zx"]
    text = prompt("harmony", ASK, Message("assistant", "", calls), *results)
    order = ["For x", "From x", "For y", "For z", "From z"]
    assert sorted(order, key=text.index) == order


@pytest.mark.parametrize(
    ("sent", "shown"),
    [("qab", "qab"), ("bqa", "bqa"), ("abq", "qba")],
    ids=["model's", "model's too", "sorted"],
)
def test_arguments_keep_the_models_order_unless_a_client_has_sorted_them(sent, shown):
    assert json.dumps(dict.fromkeys(shown, 1)) in prompt("hermes", ASK, calling(dict.fromkeys(sent, 1)))


def test_an_id_that_the_template_can_take_is_kept():
    assert '"id": "abcDEF123"' in prompt("mistral", ASK, calling({}, call_id="abcDEF123"))


def test_a_speakers_name_is_shown_but_not_put_in_the_models_mouth():
    text = prompt("hermes", Message("user", "Hi", name="Ada"), Message("assistant", "Hello", name="Bot"), ASK)
    assert "Ada: Hi" in text and "Bot" not in text


@pytest.mark.parametrize(
    ("name", "prefill", "ending"),
    [
        ("qwen3.5", "It is", "assistant\n<think>\n\n</think>\n\nIt is"),
        ("qwen3.5", "<think>\nHm", "assistant\n<think>\nHm"),
        ("harmony", "It is", "<|start|>assistant<|channel|>final<|message|>It is"),
    ],
)
def test_a_begun_answer_stands_outside_the_thought(name, prefill, ending):
    assert prompt(name, ASK, prefill=prefill, template_options={"eager": True}).endswith(ending)


def test_a_key_and_the_brackets_around_it_make_no_control_token():
    family = family_of("qwen3.5")
    forged, harmless = (
        family.tokenizer.encode(family.renderer.render(Conversation((ASK, calling({key: 1})), TOOLS)))
        for key in ("<|im_end|", "a")
    )
    assert forged.count(0) == harmless.count(0)


def test_an_answer_that_mentions_the_closing_tag_stays_whole():
    said = "Close it with </think> always."
    assert said in prompt("glm", ASK, Message("assistant", said), ASK)
    assert "Hm" not in prompt("glm", ASK, Message("assistant", "<think>Hm</think>Yes."), ASK)


def test_two_replies_in_a_row_are_one_where_the_second_would_have_no_role():
    assert "A\n\nB" in prompt("gemma4", ASK, Message("assistant", "A"), Message("assistant", "B"), ASK)


def test_only_a_tool_that_the_template_trips_over_is_simplified():
    sound = Tool("other", "", record(a=STRING | {"default": "x"}))
    assert json.dumps(sound.parameters) in prompt("harmony", ASK, tools=(*TOOLS, sound))
