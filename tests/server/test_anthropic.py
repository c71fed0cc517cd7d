"""Anthropic's protocol, through its own SDK, against a scripted model."""

import base64
import copy
import json
import typing
import uuid
from dataclasses import replace

import anthropic
import jsonschema
import pytest
from anthropic.types import beta

from serving import serve_here, user
from tokenloom.protocols.anthropic import MessagesPrompt, MessagesRequest
from tokenloom.text.prompt.parts import NOT_TEXT

MESSAGES = "/v1/messages"
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
WRITE, READ = ({"name": name, "input_schema": PATH} for name in ("write", "read"))
EAGER = {"eager_input_streaming": True}
FINE_GRAINED = "fine-grained-tool-streaming-2025-05-14"
LONG_PATH = "notes/" + "very/" * 20 + "deep.txt"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
THOUGHT = "<think>\nIs it é?\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def said(*blocks):
    return [{"role": "assistant", "content": list(blocks)}]


def text(words):
    return {"type": "text", "text": words}


def round_trip(content, name="read", call_id="t1", **more):
    use = {"type": "tool_use", "id": call_id, "name": name, "input": {"path": call_id}}
    return said(use) + user([{"type": "tool_result", "tool_use_id": call_id, "content": content, **more}])


def conversation(messages=None, **body):
    return MessagesPrompt(messages=messages or user("Go."), **body).conversation()


def shown(**body):
    return [tool.name for tool in conversation(**body).tools]


@pytest.fixture
def model(family):
    return family("hermes")


@pytest.fixture
def client(model):
    with anthropic.Anthropic(base_url=model.url, api_key="unused", max_retries=0) as client:
        yield client


def asked(**more):
    return {"model": "any", "max_tokens": 400, "messages": user("Go.")} | more


@pytest.mark.parametrize(
    ("tools", "more", "streamed"),
    [
        ([WRITE, READ], {}, [False, False]),
        ([WRITE, READ], {"tool_stream": True}, [True, True]),
        ([WRITE | EAGER, READ], {}, [True, False]),
        ([WRITE | {"eager_input_streaming": False}, READ], {"tool_stream": True}, [False, True]),
    ],
)
def test_a_call_comes_in_pieces_only_where_that_is_asked_for(model, client, tools, more, streamed):
    model.script.text = call("write", path=LONG_PATH) + "\n" + call("read", path=LONG_PATH)
    with client.messages.stream(**asked(tools=tools), extra_body=more) as stream:
        places = [event.index for event in stream if event.type == "content_block_delta"]
        message = stream.get_final_message()
    assert [places.count(index) > 1 for index in (0, 1)] == streamed
    assert [block.input for block in message.content] == [{"path": LONG_PATH}] * 2
    assert message.stop_reason == "tool_use"


@pytest.mark.parametrize(
    ("option", "more", "streamed"),
    [
        (True, {}, [False, True]),
        (True, {"extra_body": {"tool_stream": False}}, [False, False]),
        (False, {"betas": ["other-2025-01-01", FINE_GRAINED]}, [False, True]),
        (False, {"betas": [FINE_GRAINED], "extra_body": {"tool_stream": False}}, [False, False]),
    ],
)
def test_the_beta_or_the_servers_option_streams_the_tools_that_say_nothing(model, option, more, streamed):
    model.script.text = call("write", path=LONG_PATH) + "\n" + call("read", path=LONG_PATH)
    tools = [WRITE | {"eager_input_streaming": False}, READ]
    service = copy.copy(model.service)
    service.jobs = replace(service.jobs, tool_stream=option)
    with (
        serve_here(service) as running,
        anthropic.Anthropic(base_url=running.url, api_key="unused") as client,
    ):
        events = client.beta.messages.create(**asked(tools=tools), stream=True, **more)
        places = [event.index for event in events if event.type == "content_block_delta"]
    assert [places.count(index) > 1 for index in (0, 1)] == streamed


@pytest.mark.parametrize("eagerly", [False, True])
def test_the_tool_runner_never_runs_a_call_that_was_cut_off(model, client, eagerly):
    model.script.text, written = call("write", path=LONG_PATH), []

    @anthropic.beta_tool(eager_input_streaming=True)
    def write(path: str = "") -> str:
        """Writes a file."""
        written.append(path)
        return "Done."

    def run(max_tokens):
        more = {"stream": True, "run_tools_eagerly": eagerly, "max_iterations": 1}
        client.beta.messages.tool_runner(**asked(max_tokens=max_tokens), tools=[write], **more).until_done()

    with pytest.raises(anthropic.APIStatusError, match="Raise max_tokens"):
        run(70)
    assert not written
    run(400)
    assert written == [LONG_PATH]


def test_a_cut_off_call_is_never_closed_and_unless_streamed_is_never_seen(model):
    model.script.text = call("write", path=LONG_PATH)
    events = model.chunks(MESSAGES, **asked(max_tokens=70, tools=[WRITE | EAGER]))
    assert [event["type"] for event in events[-3:]] == ["content_block_delta", "message_delta", "error"]
    reply = model.ok(MESSAGES, **asked(max_tokens=70, tools=[WRITE | EAGER]))
    assert (reply["content"], reply["stop_reason"]) == ([], "max_tokens")
    assert model.chunks(MESSAGES, **asked(max_tokens=70, tools=[WRITE]))[-1]["type"] == "message_stop"


def test_a_call_that_a_stop_token_cut_off_is_no_tool_use(model):
    model.script.text = call("write", path=LONG_PATH + "~")
    stop = model.ok("/tokenize", prompt="~", add_special_tokens=False)["tokens"]
    *_, ending, error = model.chunks(MESSAGES, **asked(tools=[WRITE | EAGER], stop_token_ids=stop))
    assert (ending["delta"]["stop_reason"], error["type"]) == ("end_turn", "error")


def test_a_full_context_is_told_from_a_cap(model):
    model.script.text, body = call("write", path=LONG_PATH), {"tools": [WRITE | EAGER]}
    room = model.service.context - model.ok(MESSAGES + "/count_tokens", **asked(**body))["input_tokens"]
    body["messages"] = user("Go." + "~" * (room - 70))
    assert model.ok(MESSAGES, **asked(**body))["stop_reason"] == "model_context_window_exceeded"
    assert model.ok(MESSAGES, **asked(**body, max_tokens=5))["stop_reason"] == "max_tokens"
    assert model.chunks(MESSAGES, **asked(**body))[-1]["error"]["message"].startswith("prompt is too long")


SCREEN = {"name": "computer", "display_width_px": 800, "display_height_px": 600}
EDIT = {"command": "insert", "path": "a", "insert_line": 1}


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ({"type": "bash_20250124", "name": "bash"}, {"command": "ls"}),
        (
            {"type": "text_editor_20250124", "name": "str_replace_editor"},
            {"command": "undo_edit", "path": "a"},
        ),
        (
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            EDIT | {"insert_text": "b"},
        ),
        (
            {"type": "memory_20250818", "name": "memory"},
            {"command": "rename", "old_path": "a", "new_path": "b"},
        ),
        ({"type": "computer_20241022"} | SCREEN, {"action": "mouse_move", "coordinate": [1, 2]}),
        (
            {"type": "computer_20251124", "enable_zoom": True} | SCREEN,
            {"action": "zoom", "region": [1, 2, 3, 4]},
        ),
        ({"type": "wait_20261101", "name": "wait", "max_wait_seconds": 9}, {"timeout_seconds": 5}),
    ],
)
def test_the_model_can_call_the_tools_that_anthropic_defines(model, client, tool, arguments):
    model.script.text = call(tool["name"], **arguments)
    search = {"type": "web_search_20250305", "name": "web_search"}
    [use] = client.beta.messages.create(**asked(tools=[search, tool])).content
    assert (use.name, use.input) == (tool["name"], arguments)
    assert shown(tools=[search, tool]) == [tool["name"]]


def test_an_editor_has_only_the_commands_of_its_version():
    def takes(date, arguments):
        [tool] = conversation(tools=[{"type": f"text_editor_{date}", "name": "edit"}]).tools
        closed = tool.parameters | {"additionalProperties": False}
        return jsonschema.Draft202012Validator(closed).is_valid(arguments)

    dates = (20241022, 20250429, 20250728)
    assert [takes(date, {"command": "undo_edit", "path": "a"}) for date in dates] == [True, False, False]
    assert [takes(date, EDIT | {"insert_text": "b"}) for date in dates] == [False, False, True]


@pytest.mark.parametrize("toolset", ["browser", "computer"])
def test_a_toolsets_members_take_what_the_sdk_says(toolset):
    names = typing.get_args(getattr(beta, f"Beta{toolset.title()}MemberName"))
    entry = {"type": f"{toolset}_toolset_20260801", "configs": {name: {"enabled": True} for name in names}}
    ours = {tool.name: tool.parameters for tool in conversation(tools=[entry]).tools}
    assert len(ours) == len(names)
    for name in names:
        theirs = getattr(
            beta, f"Beta{toolset.title()}{name.title().replace('_', '')}Input"
        ).model_json_schema()
        schema = ours[f"{toolset}__{name}"]
        assert set(schema["properties"]) == set(theirs["properties"]), name
        assert set(schema["required"]) == set(theirs.get("required", ())), name


def test_a_members_call_names_its_toolset_and_is_replayed_as_it_was_written(model, client):
    off = {name: {"enabled": False} for name in typing.get_args(beta.BetaBrowserMemberName)}
    tools = [{"type": "browser_toolset_20260801", "configs": off | {"navigate": None, "file_upload": {}}}]
    assert shown(tools=tools) == ["browser__navigate"]
    model.script.text = call("browser__navigate", url="back")
    first = client.beta.messages.create(**asked(tools=tools))
    [use] = first.content
    assert (use.toolset_name, use.name, use.input) == ("browser", "navigate", {"url": "back"})
    history = user("Go.") + said(use) + user([{"type": "tool_result", "tool_use_id": use.id}])
    second = client.beta.messages.create(**asked(tools=tools, messages=history, max_tokens=0))
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.output_tokens - 3


def test_a_deferred_tool_is_shown_once_it_is_referred_to_or_if_nothing_could_find_it():
    tools = [WRITE | {"defer_loading": True}, READ]
    found = user("Go.") + round_trip([{"type": "tool_reference", "tool_name": "write"}])
    assert shown(tools=tools) == ["read"]
    assert shown(tools=tools, messages=found) == ["read", "write"]
    assert shown(tools=tools, tool_choice={"type": "tool", "name": "write"}) == ["read", "write"]
    assert shown(tools=[*tools, {"type": "tool_search_tool_regex", "name": "search"}]) == ["write", "read"]
    assert shown(tools=tools[:1]) == ["write"]


def test_a_system_message_may_change_the_tools_and_the_effort_or_pass_after_one_turn():
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WRITE}},
    ]
    messages = [
        *user("Go."),
        {"role": "system", "content": changes, "output_config": {"effort": "low"}},
        {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"},
    ]
    read = conversation(messages, tools=[READ], output_config={"effort": "max"})
    assert ([tool.name for tool in read.tools], read.template_options["reasoning_effort"]) == (
        ["write"],
        "low",
    )
    assert [message.text for message in read.messages] == ["Go.", "Hurry."]
    assert [message.text for message in conversation(messages + user("On.")).messages] == ["Go.", "On."]


TIDE = "High tide is at six."
HOLDERS = [
    {"type": "document", "title": "Tides", "source": {"type": "text", "data": TIDE}},
    {"type": "document", "source": {"type": "content", "content": [text(TIDE)]}},
    {
        "type": "document",
        "source": {
            "type": "base64",
            "media_type": "text/csv",
            "data": base64.b64encode(TIDE.encode()).decode(),
        },
    },
    {"type": "search_result", "source": "almanac", "title": "Tides", "content": [text(TIDE)]},
    {"type": "browser_state", "tabs": [{"tab_id": "1", "title": TIDE, "url": "about:blank"}]},
    {"type": "compaction", "content": TIDE},
    {"type": "yet_to_be_invented", "text": TIDE},
]


@pytest.mark.parametrize("block", HOLDERS)
def test_a_block_that_holds_text_is_read_wherever_it_stands(block):
    for body in (
        {"messages": user([block, text("When?")])},
        {"messages": user("When?"), "system": [block]},
        {"messages": user("When?") + round_trip([block])},
        {"messages": user("When?") + said(block) + user("And?")},
    ):
        assert sum(TIDE in message.text for message in conversation(**body).messages) == 1


def test_a_summary_takes_the_place_of_what_came_before_it():
    summary = {"type": "compaction", "content": TIDE}
    read = conversation(user("Old.") + said(summary), system="Be brief.")
    assert [(m.role, m.text[-4:]) for m in read.messages] == [("system", "ief."), ("user", "six.")]
    assert conversation(user("Old.") + said(summary | {"content": None})).messages[0].text == "Old."


def test_what_anthropics_servers_did_is_passed_over():
    theirs = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tide"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [{"type": "web_search_result"}]},
        {"type": "mcp_tool_result", "tool_use_id": "s2", "content": "Six."},
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "yet_to_be_invented", "id": "s3"},
    ]
    plain = conversation(user("When?") + said(text(TIDE)) + user("And?"))
    assert conversation(user("When?") + said(*theirs) + said(*theirs, text(TIDE)) + user("And?")) == plain


def test_an_image_is_refused_only_while_the_user_can_take_it_back(model):
    assert "messages[0].content[0]" in model.refusal(MESSAGES, **asked(messages=user([IMAGE])))["message"]
    beside = round_trip("Read.")
    beside[-1]["content"].append(IMAGE)
    for messages in (user([IMAGE]) + user("Well?"), user("Go.") + round_trip([IMAGE]), user("Go.") + beside):
        assert NOT_TEXT in [message.text for message in conversation(messages).messages]
        model.ok(MESSAGES, messages=messages, max_tokens=1)


def test_a_result_says_how_the_call_went_and_may_be_bare_data():
    def result(content, **more):
        return conversation(user("Go.") + round_trip(content, **more)).messages[-1].text

    assert result("No.", is_error=True) == result("No.", status="failed") == "Error: No."
    assert result("Half.", status="running") == "Still running: Half."
    assert result({"tide": 6}) == '{"tide": 6}'


@pytest.mark.parametrize(("display", "visible"), [("summarized", "Is it é?"), ("omitted", "")])
def test_a_thought_is_signed_and_comes_back_whether_or_not_it_is_shown(model, client, display, visible):
    model.script.text, body = THOUGHT + "Yes.", asked(thinking={"type": "adaptive", "display": display})
    with client.messages.stream(**body) as stream:
        replies = [stream.get_final_message(), client.messages.create(**body)]
    for reply in replies:
        thought = reply.content[0]
        assert thought.thinking == visible and thought.signature
        assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens
        replayed = conversation(user("Go.") + said(thought.to_dict(), text("Yes.")) + user("And?"))
        assert replayed.messages[1].reasoning == "Is it é?"


def test_a_prefill_goes_on_from_its_text_after_a_thought(model):
    model.script.text, thought = " six.", {"type": "thinking", "thinking": "Hmm.", "signature": "x"}
    messages = user("When?") + said(thought, text("At"))
    assert conversation(messages).prefill == "At"
    assert model.ok(MESSAGES, **asked(messages=messages))["content"] == [text(" six.")]


@pytest.mark.parametrize(
    ("body", "budget", "thinks"),
    [
        ({}, None, None),
        ({"thinking": {"type": "adaptive"}}, None, True),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, 1024, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}, "output_config": {"effort": "low"}}, 7, True),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, 0, False),
        ({"thinking": {"type": "between_tools"}}, 0, True),
        ({"thinking": {"type": "between_tools"}, "messages": user("Go.") + round_trip("Read.")}, None, True),
    ],
)
def test_thinking_and_effort_set_the_budget_and_tell_the_template(body, budget, thinks):
    spec = MessagesRequest(**asked(**body)).job_spec()
    assert spec.rules.thinking_budget == budget
    assert spec.prompts[0].template_options.get("enable_thinking") is thinks


def test_a_cap_of_0_only_fills_the_cache_and_one_of_minus_1_is_none(model, client):
    model.script.text, body = "High tide.", asked(system=uuid.uuid4().hex)
    with client.messages.stream(**body | {"max_tokens": 0}) as stream:
        empty = stream.get_final_message()
    assert (empty.content, empty.stop_reason, empty.usage.output_tokens) == ([], "max_tokens", 0)
    whole = model.ok(MESSAGES, **body | {"max_tokens": -1})
    assert (whole["content"], whole["usage"]["input_tokens"]) == ([text("High tide.")], 1)
    assert model.ok(MESSAGES, **body, n_predict=0)["content"] == []
    budget = {"task_budget": {"type": "tokens", "total": 900, "remaining": 2}}
    assert model.ok(MESSAGES, **body, output_config=budget)["usage"]["output_tokens"] == 2


def test_old_results_and_thoughts_are_cleared_when_that_is_asked_for(client):
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "x"}
    messages = user("Go.") + said(thought, text("Why?")) + user("Go.") + round_trip("Kept.", "write", "t0")
    messages += round_trip("Old. " * 40) + round_trip("New.", call_id="t2") + said(thought, text("Done."))
    messages += user("And?")
    results = {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 2},
        "keep": {"type": "tool_uses", "value": 1},
        "exclude_tools": ["write"],
        "clear_tool_inputs": True,
    }
    management = {"edits": [{"type": "clear_thinking_20251015"}, results]}
    read = conversation(messages, context_management=management).messages
    assert [m.text[:5] for m in read if m.role == "tool"] == ["Kept.", "[This", "New."]
    assert [m.calls[0].arguments == "{}" for m in read if m.calls] == [False, True, False]
    assert [m.text for m in read if m.reasoning] == ["Done."]
    reply = client.beta.messages.create(
        **asked(messages=messages, max_tokens=0), context_management=management
    )
    thoughts, uses = reply.context_management.applied_edits
    assert (thoughts.cleared_thinking_turns, uses.cleared_tool_uses) == (1, 1)
    for idle in (
        results | {"trigger": {"type": "input_tokens", "value": 1000}},
        results | {"clear_at_least": {"type": "input_tokens", "value": 1000}},
        {"type": "clear_thinking_20251015", "keep": "all"},
        {"type": "compact_20260112"},
    ):
        assert conversation(messages, context_management={"edits": [idle]}) == conversation(messages)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"max_tokens": -2}, "max_tokens"),
        ({"thinking": {"type": "deeply"}}, "thinking.type"),
        ({"thinking": {"type": "adaptive", "display": "sung"}}, "thinking.display"),
        ({"output_config": {"effort": "heroic"}}, "output_config.effort"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"resumption": {"type": "enabled"}}, "resumption"),
        ({"context_management": {"edits": [{"type": "shuffle_1"}]}}, "context_management.edits[0].type"),
        ({"context_management": {"edits": [{"type": "compact_1", "trigger": {"value": 0}}]}}, "edits[0]"),
        ({"tools": [{"type": "computer_20250124", "name": "computer"}]}, "tools[0].display_width_px"),
        ({"tools": [WRITE | {"eager_input_streaming": "yes"}]}, "tools[0].eager_input_streaming"),
        ({"tools": [WRITE, WRITE]}, "Two tools"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(model, body, field):
    assert field in model.refusal(MESSAGES, **asked(**body))["message"]


def test_every_answer_has_a_request_id_even_an_error(model, client, monkeypatch):
    reply = client.messages.create(**asked(max_tokens=1))
    assert reply._request_id == reply.id
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**asked(messages=[]))
    assert refused.value.request_id == refused.value.response.headers["x-request-id"]
    with serve_here(model.service, api_keys=["ann"]) as guarded:
        assert guarded.post(MESSAGES).headers["request-id"].startswith("req_")
    monkeypatch.setattr(MessagesRequest, "job_spec", lambda self: 1 / 0)
    with pytest.raises(anthropic.InternalServerError) as crashed:
        client.messages.create(**asked())
    assert crashed.value.request_id.startswith("req_")


def test_the_list_of_models_is_as_the_sdk_expects(model, client):
    [card] = client.models.list()
    assert anthropic.types.ModelInfo.model_validate(card.to_dict()) == client.models.retrieve("any")
    assert (card.id, card.max_input_tokens) == (model.service.name, model.service.context)
