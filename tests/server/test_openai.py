"""The real `openai` SDK, and bare HTTP, against a real server."""

import json
import uuid

import openai
import pytest

from serving import CHAT, SMOL, TEXT, together, user

pytestmark = pytest.mark.slow

END_OF_TURN = "2"


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_sdk_chats_under_any_model_name_streamed_or_not(client):
    ask = {"model": "gpt-4o", "messages": user("What is the capital of France?"), "temperature": 0}
    whole = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    for reply in (whole, streamed):
        (choice,) = reply.choices
        assert (reply.model, choice.message.role, choice.finish_reason) == (SMOL, "assistant", "stop")
        assert choice.message.content == whole.choices[0].message.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert 0 <= whole.timings["queue_ms"] < whole.timings["ttft_ms"]
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOL).id] == [SMOL]


def test_chat_logprobs_spell_the_reply(client):
    reply = client.chat.completions.create(
        model="m", messages=user("Name a tree."), max_tokens=4, temperature=0, logprobs=True, top_logprobs=2
    )
    scored = reply.choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in scored).decode() == reply.choices[0].message.content
    assert all(t.logprob == t.top_logprobs[0].logprob >= t.top_logprobs[1].logprob for t in scored)


def test_choices_of_several_prompts_are_numbered_in_order_and_prompts_counted_once(client):
    ask = {"model": "m", "max_tokens": 5, "seed": 3, "n": 2, "logprobs": 0}
    prompts = [[504, 2644], [100, 200, 300]]
    both = client.completions.create(prompt=prompts, **ask)
    apart = [
        choice for prompt in prompts for choice in client.completions.create(prompt=prompt, **ask).choices
    ]
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert [(c.text, c.logprobs) for c in both.choices] == [(c.text, c.logprobs) for c in apart]
    assert both.usage.prompt_tokens == 5


def test_a_stream_never_splits_a_character(server):
    ask = {"prompt": "🦉" * 8, "max_tokens": 12, "temperature": 0}
    pieces = [chunk["choices"][0]["text"] for chunk in server.chunks(TEXT, **ask)]
    assert "" in pieces
    assert set("".join(pieces)) == {"🦉"}
    assert "".join(pieces) == server.ok(TEXT, **ask)["choices"][0]["text"]


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("wo thr", " t", "stop"),
        (["", " two"], "", "stop"),
        ([" three x", "one y"], " two three one", "length"),
    ],
)
def test_a_stop_string_never_leaks_and_a_false_start_is_not_lost(server, stop, text, reason):
    chunks = server.chunks(TEXT, prompt="one two three " * 6 + "one", max_tokens=3, temperature=0, stop=stop)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert chunks[-1]["choices"][0]["finish_reason"] == reason


def test_logit_bias_can_end_the_turn_and_ignore_eos_goes_past_it(server):
    ask = {"messages": user("Hi"), "logit_bias": {END_OF_TURN: 100}}
    ended = server.ok(CHAT, **ask, max_completion_tokens=10**6)
    assert (ended["choices"][0]["message"]["content"], ended["usage"]["completion_tokens"]) == ("", 1)
    assert server.ok(CHAT, **ask, max_tokens=5, ignore_eos=True)["usage"]["completion_tokens"] == 5


def test_usage_can_come_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.chunks(TEXT, prompt="Sea", max_tokens=3, temperature=0, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]
    assert chunks[-1]["choices"] == []


def test_bodies_as_people_send_them_give_the_same_reply(server):
    clean = {
        "messages": [{"role": "system", "content": "Be brief."}, *user("Hi é")],
        "max_tokens": 4,
        "temperature": 0,
    }
    shaped = clean | {
        "messages": [
            {"role": "developer", "content": "Be brief.", "name": None},
            *user([{"type": "text", "text": "Hi é"}]),
        ],
        **dict.fromkeys(["stop", "n", "seed", "stream", "stream_options", "logit_bias", "tools"]),
        "store": False,
        "metadata": {"a": "b"},
        "response_format": {"type": "text"},
        "temperature": "0",
    }
    with_bom = json.dumps(shaped, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    reply = server.http.post(
        CHAT, content=with_bom, headers={"content-type": "application/x-www-form-urlencoded"}
    )
    assert reply.json()["choices"] == server.ok(CHAT, **clean)["choices"]


def test_half_an_emoji_is_taken_anywhere(server):
    assert server.ok(TEXT, prompt="a\ud83e", stop="\udc00", model="\ud83e", max_tokens=1)["usage"][
        "completion_tokens"
    ]


BAD_REQUESTS = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": "Hi"}, "messages"),
    (CHAT, {"messages": ["Hi"]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": user(7)}, "messages[0].content"),
    (CHAT, {"messages": user([{"type": "image_url", "image_url": {}}])}, "messages[0].content[0]"),
    (CHAT, {"messages": user(" oak" * 8200), "stream": True}, "messages"),
    (CHAT, {"top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": -2}, "max_completion_tokens"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"stream_options": {"include_usage": "maybe"}}, "stream_options.include_usage"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": "\x04"}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": [49152]}, "prompt"),
    (TEXT, {"prompt": [[5], [-1]]}, "prompt"),
    (TEXT, {"prompt": {"text": "Hi"}}, "prompt"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (TEXT, {"max_tokens": -3}, "max_tokens"),
    (TEXT, {"temperature": -1}, "temperature"),
    (TEXT, {"temperature": float("nan")}, "temperature"),
    (TEXT, {"temperature": "hot"}, "temperature"),
    (TEXT, {"top_p": 1.5}, "top_p"),
    (TEXT, {"n": 0}, "n"),
    (TEXT, {"stop": [1]}, "stop"),
    (TEXT, {"repetition_penalty": 0}, "repetition_penalty"),
    (TEXT, {"logit_bias": {"49152": 1}}, "logit_bias"),
    (TEXT, {"logit_bias": {"oak": 1}}, "logit_bias.oak"),
    (TEXT, {"logit_bias": {"5": 1e9}}, "logit_bias"),
]


@pytest.mark.parametrize(("path", "fault", "field"), BAD_REQUESTS, ids=range(len(BAD_REQUESTS)))
def test_a_bad_request_gets_a_400_that_names_its_field(server, path, fault, field):
    error = server.refusal(path, **({"messages": user("Hi"), "prompt": "Hi"} | fault))
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert field in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}'])
def test_a_body_that_is_no_json_object_gets_a_400(server, body):
    response = server.http.post(TEXT, content=body)
    assert response.status_code == 400
    assert "body" in response.json()["error"]["message"]


def test_a_wrong_path_or_method_is_answered_in_openais_shape(server):
    assert "/v1" in server.http.post("/chat/completions").json()["error"]["message"]
    assert server.http.get(CHAT).json()["error"]["message"].startswith("Method Not Allowed")
    assert server.http.get("/health").status_code == 200


def test_other_requests_good_and_bad_change_no_bit_of_a_reply(server):
    def ask():
        return server.ok(TEXT, prompt="The harbour at dawn", max_tokens=24, logprobs=1, seed=5)["choices"]

    alone = ask()
    good = [lambda n=n: server.ok(TEXT, prompt=uuid.uuid4().hex * n, max_tokens=16) for n in range(1, 4)]
    bad = [lambda: server.refusal(TEXT, prompt=[10**9])] * 3
    assert together(ask, *good, *bad)[0] == alone
