"""No job keeps the others out, whether it fills the batch or the pool."""

from dataclasses import replace

import pytest

from driving import new_engine, picks_of, random_tokens, request
from stand_in import Loop, ask, expected_reply, pages_needed

KINDS = ["full", "window", "state"]


def choices(count, max_tokens=60, **more):
    job = object()
    return [ask([1, 2, choice], max_tokens, job=job, choice=choice, **more) for choice in range(count)]


def steps_for(loop, newcomer):
    loop.add(newcomer)
    steps = 0
    while newcomer not in loop.outcomes:
        loop.step()
        steps += 1
    return steps


def finish_exactly(loop):
    loop.finish()
    assert all(reply == expected_reply(asked) for asked, reply in loop.replies.items())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("crowd_has_priority", [False, True])
@pytest.mark.parametrize("priority", [False, True])
def test_a_request_starts_at_once_although_one_job_fills_the_batch(kind, crowd_has_priority, priority):
    loop = Loop(pages=200, kind=kind)
    loop.add(*choices(8, priority=crowd_has_priority))
    for _ in range(10):
        loop.step()
    assert max(steps_for(loop, ask([7, number], priority=priority)) for number in range(5)) <= 2
    finish_exactly(loop)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("priority", [False, True])
def test_a_request_starts_soon_although_one_job_fills_the_pool(kind, priority):
    loop = Loop(pages=pages_needed(kind, 64, 8) + pages_needed(kind, 12, 8), max_running=8, kind=kind)
    loop.add(*choices(8))
    for _ in range(12):
        loop.step()
    assert loop.scheduler.waiting and 1 < len(loop.scheduler.running) < 8
    assert steps_for(loop, ask([7] * 12, priority=priority)) <= 4
    finish_exactly(loop)


def test_only_priority_takes_the_last_place_of_another_job():
    loop, patient = Loop(pages=200), ask([9])
    loop.add(*[ask([number], 60) for number in range(4)], patient)
    loop.step()
    assert steps_for(loop, ask([7], priority=True)) == 1
    for _ in range(20):
        loop.step()
    assert not loop.replies[patient] and loop.scheduler.preemptions == 1


def test_priority_takes_the_pool_from_a_prompt_that_is_being_read():
    loop = Loop(pages=26)
    loop.add(ask(range(100), 4))
    loop.step()
    assert steps_for(loop, ask([7] * 8, priority=True)) == 1
    finish_exactly(loop)


def test_two_jobs_share_the_batch_evenly_and_then_leave_each_other_alone():
    loop, first, second = Loop(pages=200), choices(8), choices(8)
    loop.add(*first)
    for _ in range(5):
        loop.step()
    loop.add(*second)
    for _ in range(40):
        loop.step()
    assert sum(each.request in second for each in loop.scheduler.running.values()) == 2
    assert loop.scheduler.preemptions == 2


def test_a_reply_ends_although_priority_requests_never_stop_taking_its_place():
    loop, patient = Loop(pages=64, max_running=1), ask([1, 2], 20)
    loop.add(patient)
    for number in range(60):
        loop.add(ask([50 + number], priority=True))
        loop.step()
    assert loop.scheduler.preemptions > 1 and loop.replies[patient] == expected_reply(patient)


def test_replies_that_gave_way_keep_every_bit(tiny):
    engine, prompt = new_engine(tiny("llama"), threads=1, max_step_tokens=4), random_tokens(9, seed=1)
    crowd = [request(prompt, 20, seed=seed, repetition_penalty=1.3) for seed in range(4)]
    alone, picks = picks_of(engine, *map(replace, crowd)), {each: [] for each in crowd}
    for each in crowd:
        engine.scheduler.add(each)
    for step in range(1000):
        if step in (8, 11, 14):
            engine.scheduler.add(request([5, 6], 1, priority=True))
        for event in engine.step() if engine.scheduler.busy else ():
            picks.get(event.request, []).extend(event.sampled)
    assert engine.scheduler.preemptions and list(picks.values()) == alone


def test_a_job_of_many_long_prompts_takes_turns_with_a_newcomer():
    loop, job = Loop(pages=200), object()
    prompts = [ask([number] * 3 * loop.scheduler.step_tokens, 1, job=job) for number in range(20)]
    loop.add(*prompts)
    loop.step()
    steps_for(loop, ask([30], 1))
    assert sum(each in loop.outcomes for each in prompts) <= 3
    finish_exactly(loop)


def test_a_job_has_no_more_places_than_it_may_and_others_pass_it():
    loop = Loop(pages=200)
    loop.add(*choices(8, most_places=2))
    for _ in range(10):
        loop.step()
    assert (steps_for(loop, ask([7])), len(loop.scheduler.running)) == (1, 2)
    finish_exactly(loop)
