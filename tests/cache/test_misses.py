"""Every miss reason, and the walls between scopes, through a real server."""

import logging
import uuid

import numpy as np
import pytest

from serving import CHAT, TEXT, eventually, function, serve, serve_here, user
from tokenloom import LLM, SamplingParams
from tokenloom.cache import misses
from tokenloom.text.conversation import Message
from tokenloom.text.reply import cache_account

TOOLS = [function("move", {"x": {"type": "integer"}})]


def system(text):
    return [{"role": "system", "content": text}]


def said(text, **more):
    return [{"role": "assistant", "content": text, **more}]


@pytest.fixture
def ask(family):
    model, salt = family("hermes"), uuid.uuid4().hex

    def ask(messages, says="Yes.", **more):
        model.script.text = says
        return model.ok(CHAT, messages=messages, cache_salt=salt, max_tokens=60, **more)["prefix_cache"]

    ask.salt = salt
    return ask


def verdict(cache):
    place = cache["diverged_at"]
    assert place is None or place["token"] == cache["cached_tokens"]
    return cache["miss_reason"], place and place["message"]


START = system("Be brief.") + user("First question?")
LATER = START + said("Yes.") + user("Second question?")


@pytest.mark.parametrize(
    ("messages", "more", "expected"),
    [
        (LATER, {}, (None, None)),
        (START, {}, (None, None)),
        (LATER + said("Yes.") + user("Third?"), {}, (None, None)),
        (LATER + said("Another reply.") + user("Third?"), {}, (None, None)),
        (LATER + user("And more?"), {}, (None, None)),
        (system("Be brief.") + user("Unrelated?"), {}, ("new_prompt", None)),
        (system("Be long.") + LATER[1:], {}, ("system_prompt_changed", 0)),
        (LATER[1:], {}, ("system_prompt_changed", 0)),
        (LATER, {"tools": TOOLS}, ("tools_changed", 0)),
        (START + said("No.") + LATER[3:], {}, ("history_edited", 2)),
        (LATER[:3] + user("Other question?"), {}, ("history_edited", 3)),
        (
            system("Be brief.") + user("A summary.") + said("Fine.") + user("Third?"),
            {},
            ("history_edited", 1),
        ),
    ],
)
def test_a_change_is_named_and_placed_among_other_conversations(ask, messages, more, expected):
    assert verdict(ask(START)) == ("new_prompt", None)
    ask(system("Be brief.") + user("Meanwhile?"))
    assert verdict(ask(LATER)) == (None, None)
    ask(system("Be a pirate.") + user("Ahoy?"), tools=TOOLS)
    assert verdict(ask(messages, **more)) == expected


QUESTION, PIRATE = user("First question?"), system("You are a pirate, and you answer in rhyme.")
EXAMPLES = system("Be brief.") + user("Two and two?") + said("Four.")
SURROUNDINGS = system("Be brief.") + user("The folder is /shop.")


@pytest.mark.parametrize(
    ("earlier", "messages", "more"),
    [
        ([PIRATE + QUESTION], QUESTION, {}),
        ([PIRATE + QUESTION], system("You are a helpful assistant.") + QUESTION, {}),
        ([START, LATER], system("Be kind.") + QUESTION, {}),
        ([START, LATER], START, {"tools": TOOLS}),
        ([START, LATER], PIRATE + user("Ahoy?") + said("Yes.") + user("Really?"), {}),
        ([START, LATER], PIRATE + QUESTION + said("Yes.") + user("Really?"), {}),
        ([EXAMPLES + user("Three and one?")], EXAMPLES + user("Five and six?"), {}),
        ([SURROUNDINGS + user("Mend the till.")], SURROUNDINGS + user("Count the stock."), {}),
        ([START], system("Be brief.") + user("The folder is /home.") + user("Tidy it."), {}),
    ],
)
def test_another_conversation_that_began_alike_is_a_new_prompt(ask, earlier, messages, more):
    for each in earlier:
        ask(each)
    assert verdict(ask(messages, **more)) == ("new_prompt", None)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("It is 09:15 on 3 May. Be brief.", "It is 17:40 on 4 May. Be brief."),
        ("Today is Monday. Be brief.", "Today is Friday. Be brief."),
        ("Be brief.", "The shop is shut today, and so is the bank. Be brief."),
    ],
)
def test_a_revised_system_prompt_is_blamed_even_in_the_first_turn(ask, before, after):
    ask(system(before) + QUESTION)
    assert verdict(ask(system(after) + QUESTION)) == ("system_prompt_changed", 0)


@pytest.mark.parametrize(("answer", "reason"), [("Yes.", "system_prompt_changed"), ("Aye.", "new_prompt")])
def test_under_an_unrelated_system_prompt_only_the_answer_tells_whose_history_it_is(ask, answer, reason):
    ask(START)
    other = system("Talk like an old sailor.") + START[1:] + said(answer) + user("Second question?")
    assert ask(other)["miss_reason"] == reason


def test_conversations_that_began_alike_each_go_on_without_blame(ask):
    openings = [(START, "Yes."), (START, "No."), (PIRATE + QUESTION, "Yes.")]
    for messages, reply in openings:
        ask(messages, reply)
    for number, (messages, reply) in enumerate(openings):
        assert verdict(ask(messages + said(reply) + user(f"{number} more?"))) == (None, None)


def test_a_reply_that_was_made_again_hides_no_later_edit(ask):
    ask(START, "A long reply that nobody wanted.")
    ask(START)
    ask(LATER)
    ask(third := LATER + said("Yes.") + user("Third?"))
    assert verdict(ask([*third[:4], *said("No."), *third[5:]])) == ("history_edited", 4)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (LATER[:3] + user("Something else?"), (None, None)),
        (LATER + user("Something else?"), (None, None)),
        (LATER + said("On and") + user("Something else?"), (None, None)),
        (START + said("No.") + user("Something else?"), ("history_edited", 2)),
    ],
)
def test_dropping_a_cancelled_turn_is_no_edit(ask, family, messages, expected):
    model = family("hermes")

    def ended():
        return model.metric("requests_total", finish_reason="cancelled")

    ask(START)
    model.script.text, before = "On and on. " * 300, ended()
    body = {"messages": LATER, "cache_salt": ask.salt, "stream": True}
    with model.http.stream("POST", CHAT, json=body) as response:
        next(line for line in response.iter_lines() if '"content":"n' in line)
    eventually(lambda: ended() > before, 20)
    assert verdict(ask(messages)) == expected


@pytest.mark.parametrize("cut", [{"stop": [" two three"]}, {"max_completion_tokens": 8}])
@pytest.mark.parametrize("back", [[], said("On"), said("One,"), said("One, two")])
def test_a_reply_that_was_cut_may_come_back_in_part_or_not_at_all(ask, cut, back):
    ask(START)
    ask(LATER, "One, two three four.", **cut)
    assert verdict(ask(LATER + back + user("Third?"))) == (None, None)


def test_another_start_of_the_reply_is_no_edit_but_another_speaker_is(ask):
    begun = {"continue_final_message": True, "add_generation_prompt": False}
    ask(START)
    ask(LATER + said("Surely"), " so.", **begun)
    assert verdict(ask(LATER + said("Never"), " so.", **begun)) == (None, None)
    assert verdict(ask(LATER + said("Never so.") + user("Third?"))) == (None, None)
    ann, bob = (cache_account.message_digest(Message("user", "Hi.", name=name)) for name in ("ann", "bob"))
    assert ann != bob


def test_a_template_that_drops_old_reasoning_is_rerendered(ask):
    ask(START, "<think>\nHmm.\n</think>\n\nYes.")
    second = START + said("Yes.", reasoning_content="Hmm.") + user("Second?")
    assert verdict(ask(second)) == (None, None)
    assert verdict(ask(second + said("Yes.") + user("Third?"))) == ("rerendered", 2)


def test_eviction_and_a_disabled_cache_are_named(tiny):
    one, first, other = SamplingParams(max_tokens=1), list(range(3, 103)), list(range(150, 250))
    with LLM(tiny("llama"), kv_cache_tokens=160) as llm:
        reasons = [llm.generate(prompt, one).prefix_cache for prompt in (first, other, first, [*first, 9, 9])]
    assert [cache.miss_reason for cache in reasons] == ["new_prompt", "new_prompt", "evicted", None]
    assert (reasons[2].diverged_at.token, reasons[3].computed_tokens) == (32, 2)
    with LLM(tiny("llama"), prefix_cache=False) as llm:
        assert llm.generate(first, one).prefix_cache.miss_reason == "disabled"


def test_the_log_says_why_without_the_text(ask, caplog):
    caplog.set_level(logging.INFO, "tokenloom.requests")
    ask(START)
    token = ask(system("Be secret.") + START[1:])["cached_tokens"]
    assert f"because the system prompt changed at token {token} in message 0" in caplog.text
    assert "secret" not in caplog.text


def test_history_is_bounded_in_one_scope_and_in_many():
    history, tokens = misses.History(None), np.zeros(20_000, np.int32)
    for number in range(5000):
        scope = b"one" if number < 1000 else b"%d" % number
        forecast = history.forecast(b"", misses.Outline(tokens))
        history.remember(misses.Record(scope, misses.Outline(tokens), 1, b""), forecast)
        assert len(history._scopes.get(b"one", ())) <= misses.RECORDS_A_SCOPE
    assert len(history._scopes) == len(history._records) <= misses.MOST_BYTES / tokens.nbytes


def test_a_key_guards_every_route_but_health(family):
    with serve_here(family("hermes").service, api_keys=["ann", "bö"]) as server:
        paths = server.http.get("/openapi.json", headers={"x-api-key": "ann"}).json()["paths"]
        for path, methods in (paths | {"/openapi.json": ["get"], "/": ["get"]}).items():
            for headers in ({}, {"authorization": "Bearer an"}, {"authorization": "Basic !"}):
                status = server.http.request(next(iter(methods)), path, headers=headers).status_code
                assert status == (200 if path == "/health" else 401)
        assert server.http.get("/v1/models", auth=("", "bö")).status_code == 200
        assert server.post("/v1/messages").json()["error"]["type"] == "authentication_error"


@pytest.mark.slow
def test_scopes_share_nothing_and_each_is_erased_alone_from_memory_and_disk(tiny, tmp_path):
    arguments = [tiny("llama"), "--cache-dir", tmp_path, "--api-key", "ann", "--api-key", "bob"]
    scopes = [("ann", ""), ("ann", "x"), ("bob", "")]

    def hits(server):
        body = {"prompt": list(range(3, 73)), "max_tokens": 1}
        replies = [
            server.http.post(TEXT, json=body | {"cache_salt": salt}, headers={"x-api-key": key}).json()
            for key, salt in scopes
        ]
        return [(r["prefix_cache"]["cached_tokens"], r["prefix_cache"]["miss_reason"]) for r in replies]

    hit, miss = (69, None), (0, "new_prompt")
    with serve(*arguments) as server:
        assert hits(server) == [miss] * 3
        eventually(lambda: len(list(tmp_path.glob("*/*.kv"))) == 9)
        erased = server.http.delete("/v1/cache?cache_salt=x", headers={"x-api-key": "ann"}).json()
        assert (erased["memory_blocks"], len(list(tmp_path.glob("*/*.kv")))) == (3, 6)
        assert hits(server) == [hit, miss, hit]
        server.http.delete("/v1/cache", headers={"authorization": "Bearer bob"})
        server.process.terminate()
        assert server.process.wait() == 0
    with serve(*arguments) as server:
        assert hits(server) == [hit, hit, miss]


def test_a_misspelt_salt_erases_nothing(family):
    http = family("hermes").http
    for response in (
        http.delete("/v1/cache?salt=x"),
        http.request("DELETE", "/v1/cache", json={"salt": "x"}),
    ):
        assert (response.status_code, response.json()["error"]["param"]) == (400, "salt")


def test_a_request_that_outlives_its_scope_is_not_remembered():
    history, prompt = misses.History(None), misses.Outline(np.arange(50, dtype=np.int32))
    running = {scope: history.forecast(scope, prompt) for scope in (b"erased", b"kept")}
    history.forget(b"erased")
    for scope, forecast in running.items():
        history.remember(misses.Record(scope, prompt, 50, b""), forecast)
    assert [history.forecast(scope, prompt).reusable for scope in running] == [0, 49]
