"""--cache-ttl holds while no request comes."""

import threading

import pytest

from driving import random_tokens
from serving import eventually
from tokenloom import LLM, SamplingParams
from tokenloom.cache.expiry import Sweeper
from tokenloom.protocols.responses.store import ResponseStore

PROMPT, PARAMS = random_tokens(70, seed=1), SamplingParams(max_tokens=2)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_blocks_and_the_record_of_prompts_expire_while_idle_and_the_miss_is_still_explained(tiny, name):
    with LLM(tiny(name), device="cpu", cache_ttl=0.2) as llm:
        llm.generate(PROMPT, PARAMS)
        eventually(lambda: not llm._service.view.counts().cached_blocks)
        eventually(lambda: not llm._service.jobs.history._records)
        reasons = [llm.generate(each, PARAMS).prefix_cache.miss_reason for each in (PROMPT[::-1], PROMPT)]
    assert reasons == ["new_prompt", "expired"]


def test_kept_responses_expire_while_idle_and_the_thread_that_sees_to_it_then_ends(monkeypatch):
    monkeypatch.setattr("tokenloom.protocols.responses.store.sweeper", Sweeper())  # one of its own
    others = set(threading.enumerate())
    store = ResponseStore(ttl=0.2)
    assert store.keeper(b"scope", [], store.erasure(b"scope"))({"id": "resp_1", "output": []})
    eventually(lambda: not store._kept)
    eventually(lambda: set(threading.enumerate()) <= others)
