"""What lies in the gap between two steps, when a GPU is idle, and what is kept out of it."""

import threading
import time
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import pytest

from driving import new_engine, picks_of, request
from serving import eventually
from tokenloom import LLM, SamplingParams
from tokenloom.core.thread import EngineThread
from tokenloom.model.runner import Picks
from tokenloom.text.reply.writer import ReplyText


def note_calls(monkeypatch, calls, owner, name):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or real(*arguments))


@pytest.mark.parametrize(
    ("queues_work", "middle_step"),
    [
        (True, ["plan", "forward", "settings", "read_ahead", "send", "fetch"]),
        (False, ["plan", "send", "forward", "settings", "read_ahead", "fetch"]),
    ],
)
def test_a_steps_tokens_are_sent_as_the_engine_waits_for_the_next_but_the_first_and_last_at_once(
    tiny, monkeypatch, queues_work, middle_step
):
    engine, calls, events = new_engine(tiny("llama"), speculate="off"), [], SimpleQueue()
    engine.runner.queues_work = queues_work
    for owner, name in [
        (engine.scheduler, "plan"),
        (engine.runner, "forward"),
        (engine.sampler, "settings"),
        (engine.speculator, "read_ahead"),
        (Picks, "fetch"),
    ]:
        note_calls(monkeypatch, calls, owner, name)
    with closing(EngineThread(engine)) as thread:
        thread.submit([request([5, 6], 3)], events.put, lambda deliver: calls.append("send") or deliver())
        assert [events.get(timeout=60).outcome is None for _ in range(3)] == [True, True, False]
    plain_step = ["plan", "forward", "settings", "read_ahead", "fetch"]
    assert calls == [*plain_step, "send", *plain_step, *middle_step, "send"]


def test_a_token_is_not_held_back_by_other_work_between_steps(tiny):
    engine, events, found = new_engine(tiny("llama"), speculate="off"), SimpleQueue(), SimpleQueue()
    committed = []

    def post_work_at_the_second_token(token):
        committed.append(token)
        if len(committed) == 2:
            thread._inbox.put(lambda: found.put(events.qsize()))
        return False

    with closing(EngineThread(engine)) as thread:
        asked = replace(request([5, 6], 5), should_stop=post_work_at_the_second_token)
        thread.submit([asked], events.put, lambda deliver: deliver())
        assert found.get(timeout=60) == 2


@pytest.mark.parametrize("stop", [None, "never said"])
def test_the_engines_thread_reads_text_only_to_look_for_a_stop_string(tiny, monkeypatch, stop):
    threads, write = set(), ReplyText.write

    def noted_write(text, token):
        threads.add(threading.current_thread().name)
        write(text, token)

    monkeypatch.setattr(ReplyText, "write", noted_write)
    with LLM(tiny("llama")) as llm:
        llm.generate("Hi", SamplingParams(max_tokens=5, ignore_eos=True, stop=stop or ()))
    assert threads == {"tokenloom-replies", *["tokenloom-engine"] * bool(stop)}


def test_a_listener_that_cannot_be_told_of_its_failure_stops_the_engine_for_all(tiny):
    events = SimpleQueue()
    with closing(EngineThread(new_engine(tiny("llama", max_position_embeddings=60_000)))) as thread:
        thread.submit([request([5], 50_000)], events.put)
        thread.submit([request([6], 50_000)], lambda event: 1 / 0)
        while not (outcome := events.get(timeout=60).outcome):
            pass
    assert "The engine has failed with ZeroDivisionError" in outcome.error


def test_a_drafter_that_fails_while_reading_ahead_costs_no_reply(tiny, monkeypatch):
    engine, asked = new_engine(tiny("llama")), [request([5, 6, 7] * 3), request([8, 9])]
    expected = picks_of(engine, *asked)
    monkeypatch.setattr(engine.speculator.drafters[0], "read_ahead", lambda *_: 1 / 0)
    assert picks_of(engine, *asked) == expected


@pytest.mark.parametrize("closer", ["caller", "engine", "replies"])
def test_closing_from_any_thread_ends_them_all_after_the_last_event(tiny, closer):
    before, events = set(threading.enumerate()), SimpleQueue()
    thread = EngineThread(new_engine(tiny("llama", max_position_embeddings=60_000), threads=1))
    ours = [each for each in set(threading.enumerate()) - before if each.name.startswith("tokenloom")]

    def listen(event):
        if event.first and closer == "replies":
            thread.close()
        if event.outcome:
            time.sleep(0.1)
            events.put(event.outcome.error)

    thread.submit([request([5], 50_000)], listen)
    if closer == "caller":
        thread.close()
        assert not events.empty()
    elif closer == "engine":
        thread.call(thread.close)
    assert "has been closed" in events.get(timeout=60)
    eventually(lambda: thread._engine is None and not any(each.is_alive() for each in ours))
