"""OpenAI's Responses: its kinds of tool, its histories, what is kept, and its fields."""

import asyncio
import base64
import json

import agents
import anthropic
import openai
import pytest

from serving import serve_here, user
from tokenloom.protocols.responses import store
from tokenloom.protocols.responses.progress import PatchProgress
from tokenloom.service.jobs import JobBuilder
from tokenloom.text.prompt.parts import NOT_TEXT

RESPONSES = "/v1/responses"
WORDS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
SAY = {"type": "function", "name": "say", "parameters": WORDS, "strict": False}
PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": WORDS}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="}
CALLED = {"type": "function_call", "call_id": "c", "name": "say", "arguments": "{}"}
HI, LONG = {"text": "Hi"}, 'A "long" line,\né\\ and more of it.'


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": list(tools)}


def call(name, arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


@pytest.fixture
def model(family):
    running = family("hermes")
    running.script.text = "Fine."
    return running


@pytest.fixture
def client(model):
    """It checks every reply and event against the SDK's own types."""
    with openai.OpenAI(
        base_url=f"{model.url}/v1", api_key="unused", _strict_response_validation=True
    ) as made:
        yield made


@pytest.fixture
def prompt(model, monkeypatch):
    """Makes a request, and gives the text of the prompt that the engine got."""
    jobs, sent = model.service.jobs, []
    submit = jobs.thread.submit

    def watched(requests, *more):
        sent.extend(requests)
        submit(requests, *more)

    def text(**body):
        model.ok(RESPONSES, max_output_tokens=1, **body)
        return b"".join(map(jobs.prompts.tokenizer.piece, sent[-1].prompt)).decode()

    monkeypatch.setattr(jobs.thread, "submit", watched)
    return text


def result(kind, output="ok"):
    return {"type": f"{kind}_output", "output": output}


CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
EDIT = {"type": "update_file", "path": "a", "diff": "@@\n-é\n+e"}
SCREEN = {"type": "computer_screenshot", "image_url": IMAGE["image_url"]}
# The tool, what the model writes, what the call's item must hold, and the result that a client sends.
ROUND_TRIPS = {
    "namespace": (
        namespace("mcp__sea__", SAY),
        call("mcp__sea__say", HI),
        {"type": "function_call", "namespace": "mcp__sea__", "name": "say", "arguments": json.dumps(HI)},
        result("function_call"),
    ),
    "custom": (
        namespace("functions", PATCH),
        call("patch", {"input": LONG}),
        {"type": "custom_tool_call", "namespace": "functions", "name": "patch", "input": LONG},
        result("custom_tool_call"),
    ),
    "shell": (
        {"type": "shell"},
        call("shell", {"commands": ["ls"], "timeout_ms": 5}),
        {"type": "shell_call", "action": {"commands": ["ls"], "timeout_ms": 5}},
        result("shell_call", [{"stdout": "a", "stderr": "", "outcome": {"type": "timeout"}}]),
    ),
    "local_shell": (
        {"type": "local_shell"},
        call("local_shell", {"command": ["ls"]}),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        result("local_shell_call"),
    ),
    "update": (
        {"type": "apply_patch"},
        call("apply_patch", EDIT),
        {"type": "apply_patch_call", "operation": EDIT},
        result("apply_patch_call"),
    ),
    "delete": (
        {"type": "apply_patch"},
        call("apply_patch", {"type": "delete_file", "path": "a", "diff": ""}),
        {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
        result("apply_patch_call", None),
    ),
    "tool_search": (
        SEARCH,
        call("tool_search", HI),
        {"type": "tool_search_call", "execution": "client", "arguments": HI},
        {"type": "tool_search_output", "tools": []},
    ),
    "computer": (
        {"type": "computer"},
        call("computer", {"actions": [CLICK]}),
        {"type": "computer_call", "actions": [CLICK]},
        result("computer_call", SCREEN),
    ),
}


@pytest.mark.parametrize("kind", ROUND_TRIPS)
def test_each_kind_of_call_is_its_own_item_and_is_replayed_as_it_was_written(model, client, kind):
    tool, model.script.text, wanted, answer = ROUND_TRIPS[kind]
    more = {"tool_stream": kind != "update", "cache_salt": kind}  # the SDK has no types for a diff's events
    asked = {"model": "any", "tools": [tool], "extra_body": more}
    with client.responses.stream(**asked, input="Go.") as stream:
        (item,) = [event.item for event in stream if event.type == "response.output_item.done"]
        first = stream.get_final_response()
    assert wanted.items() <= item.to_dict().items()
    replayed = [*user("Go."), item.model_dump(), answer | {"call_id": item.call_id}]  # with its nulls
    second = client.responses.create(**asked, input=replayed, max_output_tokens=1)
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1


@pytest.mark.parametrize(
    ("choice", "wanted"),
    [
        ({"type": "function", "name": "say"}, ("function_call", None)),
        ({"type": "function", "name": "say", "namespace": "b"}, ("function_call", "b")),
        ({"type": "function", "name": "a.say"}, ("function_call", "a")),
        ({"type": "function", "name": "shell"}, ("function_call", None)),
        ({"type": "shell"}, ("shell_call", None)),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}, namespace("b")]},
            ("function_call", "b"),
        ),
    ],
)
def test_a_choice_tells_apart_tools_of_the_same_name(model, choice, wanted):
    bare = {
        "type": "function",
        "name": "say",
        "parameters": {"type": "object", "additionalProperties": False},
    }
    tools = [{"type": "shell"}, namespace("a", bare), namespace("b", bare), bare, bare | {"name": "shell"}]
    model.script.text = call("shell_2", {"commands": ["ls"]})
    asked = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "temperature": 0}
    (item,) = model.ok(RESPONSES, input="Go.", **asked)["output"]
    assert (item["type"], item.get("namespace")) == wanted


def test_the_model_is_told_grammars_and_namespaces_but_not_of_hosted_tools(prompt):
    grammar = {"format": {"type": "grammar", "syntax": "lark", "definition": "start: DIGIT+"}}
    hosted = [{"type": "web_search"}, {"type": "tool_search"}]
    hosted.append({"type": "shell", "environment": {"type": "container_auto"}})
    text = prompt(input="Go.", tools=[namespace("sea", SAY, PATCH | grammar), *hosted])
    assert ("start: DIGIT+" in text, text.count("All of sea.")) == (True, 1)
    assert "search" not in text and "shell" not in text


def test_items_bring_and_withdraw_tools(model, prompt):
    searched = {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": HI}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [namespace("sea", SAY)]}
    history = [{"type": "additional_tools", "tools": [SEARCH, PATCH]}, *user("Go."), searched, found]
    model.script.text = call("sea__say", HI)
    assert model.ok(RESPONSES, input=history)["output"][0]["namespace"] == "sea"
    update = {"type": "configuration_update", "tools": {"remove": [PATCH], "add": [{"definition": SAY}]}}
    before, after = prompt(input=history), prompt(input=[*history, update])
    assert [('"patch"' in text, '"say"' in text) for text in (before, after)] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize(("tool", "key"), [(SAY, "text"), (PATCH, "input")])
def test_arguments_are_streamed_only_when_that_is_asked_for(model, tool, key):
    model.script.text = call(tool["name"], {key: LONG})
    whole, pieces = (
        [e["delta"] for e in model.chunks(RESPONSES, input="Go.", tools=[tool], **more) if "delta" in e]
        for more in ({}, {"tool_stream": True})
    )
    assert (
        whole == ["".join(pieces)] == [LONG if tool is PATCH else json.dumps({key: LONG}, ensure_ascii=False)]
    )
    assert len(pieces) > 10


@pytest.mark.parametrize(("tool", "key"), [(SAY, "text"), (PATCH, "input")])
def test_a_call_cut_off_in_the_stream_is_never_done_and_fails_the_response(model, client, prompt, tool, key):
    model.script.text = "Sure.\n" + call(tool["name"], {key: "zq" * 200})
    asked = {"model": "any", "input": "Go.", "tools": [tool], "max_output_tokens": 80}
    events = list(client.responses.create(**asked, stream=True, extra_body={"tool_stream": True}))
    response = events[-1].response
    assert {event.output_index for event in events if event.type.endswith(".done")} == {0}
    assert (events[-1].type, response.incomplete_details.reason) == ("response.failed", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    assert "zq" not in prompt(input="Again.", previous_response_id=response.id)
    unstreamed = client.responses.create(**asked, extra_body={"tool_stream": True})
    assert (unstreamed.status, [item.type for item in unstreamed.output]) == ("incomplete", ["message"])


COMMANDS = {"commands": [LONG, "", "echo 😀"]}
LONG_EDIT = EDIT | {"diff": LONG}


@pytest.mark.parametrize(
    ("tool", "arguments", "key", "texts"),
    [("shell", COMMANDS, "command", COMMANDS["commands"]), ("apply_patch", LONG_EDIT, "diff", [LONG])],
)
def test_commands_and_diffs_are_streamed_and_are_never_done_if_cut_off(model, tool, arguments, key, texts):
    model.script.text = call(tool, arguments)
    asked = {"model": "any", "input": "Go.", "tools": [{"type": tool}], "extra_body": {"tool_stream": True}}
    with openai.OpenAI(base_url=f"{model.url}/v1", api_key="unused") as client:
        with client.responses.stream(**asked) as stream:
            events = [event.to_dict(warnings=False) for event in stream]
        cap = events[-1]["response"]["usage"]["output_tokens"] - 10
        cut = list(client.responses.create(**asked, stream=True, max_output_tokens=cap))
    pieces = [(event.get("command_index", 0), event["delta"]) for event in events if "delta" in event]
    assert ["".join(piece for at, piece in pieces if at == index) for index in range(len(texts))] == texts
    assert [event[key] for event in events if event["type"].endswith(f"{key}.done")] == texts
    assert len(pieces) > 10 and events[2]["item"]["status"] == "in_progress"
    assert cut[-1].type == "response.failed" and not any(event.type.endswith(".done") for event in cut)
    assert [item.status for item in cut[-1].response.output] == ["incomplete"]


def test_a_patch_is_not_announced_before_its_path_is_whole():
    progress = PatchProgress()
    for letter in json.dumps(LONG_EDIT, sort_keys=True):
        assert not progress.grow(letter, whole=False) and not progress.opening


def test_a_cut_off_call_that_was_held_back_leaves_no_trace(model):
    model.script.text = call("local_shell", {"command": ["zq" * 200]})
    asked = {"tools": [{"type": "local_shell"}], "tool_stream": True, "max_output_tokens": 80}
    _, _, last = model.chunks(RESPONSES, input="Go.", **asked)
    assert (last["type"], last["response"]["output"]) == ("response.incomplete", [])


def test_a_call_cut_off_by_the_context_tells_agents_to_compact(model):
    model.script.text = call("say", {"text": "zq" * 200})
    used = model.ok(f"{RESPONSES}/input_tokens", input="~", tools=[SAY])["input_tokens"]
    filled = "~" * (model.service.context - used - 80)
    last = model.chunks(RESPONSES, input=filled, tools=[SAY], tool_stream=True)[-1]
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_the_agents_sdk_runs_a_streamed_call_only_if_it_is_whole(model):
    ran = []

    @agents.function_tool
    def say(text: str) -> str:
        ran.append(text)
        return "ok"

    async def run(cap):
        async with openai.AsyncOpenAI(base_url=f"{model.url}/v1", api_key="unused") as client:
            agent = agents.Agent(
                "a",
                model=agents.OpenAIResponsesModel("any", client),
                model_settings=agents.ModelSettings(max_tokens=cap, extra_body={"tool_stream": True}),
                tools=[say],
                tool_use_behavior="stop_on_first_tool",
            )
            running = agents.Runner.run_streamed(
                agent, "Go.", run_config=agents.RunConfig(tracing_disabled=True)
            )
            async for _ in running.stream_events():
                pass

    model.script.text = call("say", {"text": "zq" * 40})
    with pytest.raises(agents.ModelBehaviorError, match="cut off"):
        asyncio.run(run(70))
    asyncio.run(run(300))
    assert ran == ["zq" * 40]


def test_a_history_is_read_for_its_text_and_the_rest_never_ends_it(model, prompt):
    def file(data, label="data:text/plain;base64,"):
        return {"type": "input_file", "filename": "f", "file_data": label + base64.b64encode(data).decode()}

    history = [
        *user([IMAGE, file(b"One"), file(b"Two", ""), file(b"%PDF-1.7"), {"type": "new", "text": "Three"}]),
        {"type": "web_search_call", "id": "w", "action": {"query": "hidden"}},
        {"type": "mcp_call", "id": "m", "name": "hidden", "arguments": "{}", "output": "hidden"},
        {"type": "tool_search_call", "execution": "server", "arguments": {"query": "hidden"}},
        {"type": "compaction", "encrypted_content": "hidden"},
        {"type": "agent_message", "content": [{"type": "input_text", "text": "Four"}]},
        CALLED,
        {"type": "function_call_output", "call_id": "c", "output": [IMAGE, file(b"Five")]},
        *user([IMAGE]),
    ]
    text = prompt(input=history)
    assert all(word in text for word in ("One", "Two", "Three", "Four", "Five"))
    assert (text.count(NOT_TEXT), "hidden" in text) == (4, False)
    assert model.refusal(RESPONSES, input=history[:1])["param"] == "input[0].content[0]"


def test_the_model_is_told_how_a_command_or_a_patch_went(prompt):
    ran = {"stdout": "Out", "stderr": "Err", "outcome": {"type": "exit", "exit_code": 3}}
    results = [result("shell_call", [ran]), result("apply_patch_call", None) | {"status": "failed"}]
    text = prompt(input=[*user("Go."), CALLED, *results])
    assert "Out\nErr\nExit code: 3" in text and "Failed." in text


def test_a_kept_response_stands_for_its_history_but_not_its_instructions(client, prompt):
    first = client.responses.create(model="any", input="One.", instructions="Be odd.")
    second = client.responses.create(model="any", input="Two.", previous_response_id=first.id)
    client.responses.delete(first.id)
    said = {"role": "assistant", "content": "Fine."}
    whole = prompt(input=[*user("One."), said, *user("Two."), said, *user("Three.")])
    assert prompt(input="Three.", previous_response_id=second.id) == whole
    listed = list(client.responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in listed] == ["One.", "Fine.", "Two."]
    references = [{"type": "item_reference", "id": item.id} for item in (*listed, *second.output)]
    assert prompt(input=references + user("Three.")) == whole
    assert client.responses.retrieve(second.id) == second
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


def test_a_response_is_kept_only_for_its_scope_and_until_that_is_erased(model):
    with serve_here(model.service, api_keys=["ann", "bob"]) as server:

        def found(response, key="ann", salt="s"):
            server.http.headers["x-api-key"] = key
            asked = {"max_output_tokens": 0, "cache_salt": salt, "store": False}
            replies = [
                server.post(RESPONSES, previous_response_id=response["id"], **asked),
                server.post(RESPONSES, input=[{"id": response["output"][0]["id"]}], **asked),
                server.http.get(f"{RESPONSES}/{response['id']}?cache_salt={salt}"),
            ]
            assert [reply.status_code for reply in replies] in ([200] * 3, [400, 400, 404])
            return replies[0].is_success

        server.http.headers["x-api-key"] = "ann"
        kept, unkept = (server.ok(RESPONSES, input="Hi", cache_salt="s", store=on) for on in (True, False))
        assert not any([found(kept, "bob"), found(kept, salt=""), found(unkept), unkept["store"]])
        server.http.delete("/v1/cache")
        assert found(kept)
        server.http.delete("/v1/cache?cache_salt=s")
        assert not found(kept)


def test_the_store_is_bounded_in_size_and_age_and_honours_an_erasure_in_flight(monkeypatch):
    kept = store.ResponseStore(ttl=60, capacity=100_000)

    def keep(name, size=9000):
        items = [{"id": "i", "content": "x" * size}]
        return kept.keeper(b"", items, kept.erasure(b""))({"id": name, "output": []})

    for number in range(30):
        assert keep(str(number)) and kept.get(b"", "0")
    assert [number for number in range(30) if kept.get(b"", str(number))] == [0, *range(22, 30)]
    assert not keep("huge", 50_000)
    late = kept.keeper(b"other", [], kept.erasure(b"other"))
    kept.forget(b"other")
    assert not late({"id": "late", "output": []})
    kept.get(b"", "0").used -= 61
    for number in range(22, 30):
        kept.delete(b"", str(number))
    assert not kept.get(b"", "0")


def test_an_erasure_while_a_request_is_being_read_keeps_its_history_from_living_on(model, monkeypatch):
    first = model.ok(RESPONSES, input="A secret.", cache_salt="race")
    build = JobBuilder.build

    def erased_meanwhile(*arguments):
        assert model.http.delete("/v1/cache?cache_salt=race").status_code == 200
        return build(*arguments)

    monkeypatch.setattr(JobBuilder, "build", erased_meanwhile)
    second = model.ok(RESPONSES, input="More.", previous_response_id=first["id"], cache_salt="race")
    assert not second["store"]


def test_compaction_is_refused_only_once_it_is_due(model):
    def asked(threshold):
        return {
            "input": "Go.",
            "context_management": [{"type": "compaction", "compact_threshold": threshold}],
        }

    length = model.ok(RESPONSES, **asked(1000))["usage"]["input_tokens"]
    assert model.refusal(RESPONSES, **asked(length))["param"] == "context_management"
    assert "Compact in the client" in model.refusal(f"{RESPONSES}/compact", input="Go.")["message"]


def test_truncation_drops_the_oldest_turns_and_then_keeps_the_same_start(model):
    def asked(turns, **more):
        history = [{"role": "developer", "content": "Rules."}]
        for number in range(turns):
            history += [*user(f"<{number}>" + "~" * 300), {"role": "assistant", "content": "Fine."}]
        return {"input": history + user("Last."), "max_output_tokens": 1, **more}

    assert model.refusal(RESPONSES, **asked(15))["code"] == "context_length_exceeded"
    counted = model.ok(f"{RESPONSES}/input_tokens", **asked(20, truncation="auto"))["input_tokens"]
    first, second = (model.ok(RESPONSES, **asked(turns, truncation="auto"))["usage"] for turns in (20, 21))
    assert counted == first["input_tokens"] <= model.service.context * 3 / 4
    assert second["input_tokens_details"]["cached_tokens"] > first["input_tokens"] - 30


def test_truncation_keeps_the_task_of_a_long_run_of_calls(prompt):
    history = user("Task.")
    for number in range(30):
        output = f"<{number}>" + "~" * 300
        history += [CALLED, {"type": "function_call_output", "call_id": "c", "output": output}]
    text = prompt(input=history, instructions="Rules.", truncation="auto")
    assert [part in text for part in ("Rules.", "Task.", "<0>", "<29>")] == [True, True, False, True]
    assert text.count("<tool_call>") == text.count("~" * 300)


def test_logprobs_spell_the_text_alone(model, client):
    model.script.text = "<think>\nHm.\n</think>\n\nYes, é.\n" + call("say", HI)
    asked = {"model": "any", "input": "Go.", "tools": [SAY], "include": ["message.output_text.logprobs"]}
    events = list(client.responses.create(**asked, top_logprobs=2, stream=True))
    (part,) = events[-1].response.output[1].content
    assert bytes(byte for each in part.logprobs for byte in each.bytes).decode() == part.text == "Yes, é."
    assert {len(each.top_logprobs) for each in part.logprobs} == {2}
    streamed = [each for e in events if e.type == "response.output_text.delta" for each in e.logprobs]
    assert [each.logprob for each in streamed] == [each.logprob for each in part.logprobs]


@pytest.mark.parametrize(
    ("fields", "status", "items"),
    [
        ({"max_tokens": 1}, "incomplete", ["incomplete"]),
        ({"n_predict": 0}, "incomplete", []),
        ({"max_output_tokens": -1}, "completed", ["completed"]),
        ({"max_output_tokens": 0, "max_tokens": 9}, "incomplete", []),
        ({"prompt_cache_options": {"prewarm": True}}, "completed", []),
    ],
)
def test_caps_are_obeyed(model, fields, status, items):
    reply = model.ok(RESPONSES, input="Go.", **fields)
    assert (reply["status"], [item["status"] for item in reply["output"]]) == (status, items)


def test_settings_reach_the_prompt(prompt):
    assert "brief" in prompt(input="Go.", text={"verbosity": "low"})
    assert prompt(input="Go.", text={"verbosity": "medium"}) == prompt(input="Go.")
    update = {"type": "configuration_update", "reasoning": {"effort": "none"}}
    assert prompt(input=[update, *user("Go.")], reasoning={"effort": "high"}).endswith("</think>\n\n")
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    history = [*user("Go."), thought, {"role": "assistant", "content": "Gone."}, *user("Again.")]
    assert "Hm." in prompt(input=history)
    assert "Hm." not in prompt(input=history, reasoning={"context": "current_turn"})


def test_the_request_is_echoed(client):
    asked = {"instructions": "Be odd.", "metadata": {"run": "7"}, "truncation": "auto", "max_tool_calls": 3}
    asked |= {"store": False, "user": "ann", "service_tier": "priority", "max_output_tokens": 9}
    assert asked.items() <= client.responses.create(model="any", input="Go.", **asked).to_dict().items()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "web_search_call"}]}, "input"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0]"),
        ({"input": [{"type": "shell_call", "action": 1}]}, "input[0].action"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ({"text": {"verbosity": "none"}}, "text.verbosity"),
        ({"tools": [SAY, SAY]}, "tools"),
        ({"tools": [namespace("a", 7)]}, "tools[0].tools[0]"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(model, fields, param):
    assert model.refusal(RESPONSES, **{"input": "Go."} | fields)["param"] == param


def test_both_sdks_read_the_list_of_models(model, client):
    other = anthropic.Anthropic(base_url=model.url, api_key="unused")
    names = [card.id for card in client.models.list()], [card.display_name for card in other.models.list()]
    assert names == ([model.service.name],) * 2
    assert other.models.retrieve("any").max_input_tokens == model.service.context
