"""The garbage collector may drop a stream or an LLM on any thread, under any lock."""

import gc
import threading

import pytest

from serving import eventually
from tokenloom import LLM, SamplingParams

PATIENCE = 60  # seconds, after which a wait is taken to be for ever


@pytest.mark.parametrize("lock", ["the engine's", "the disk's"])
def test_a_stream_and_its_llm_are_collected_under_a_lock_that_closing_needs(tiny, tmp_path, lock):
    llm = LLM(tiny("llama"), device="cpu", cache_dir=tmp_path)
    engine = llm._service._thread
    disk = engine.engine.scheduler.cache.disk
    garbage = [llm.stream("The cat", SamplingParams(ignore_eos=True))]
    next(garbage[0])
    garbage.append(garbage)  # a cycle, which only the collector frees
    last_reference = [garbage]
    del llm, garbage

    def collect():
        with engine._lock if lock == "the engine's" else disk._changed:
            last_reference.clear()
            gc.collect()

    collector = threading.Thread(target=collect, daemon=True)
    collector.start()
    collector.join(PATIENCE)
    assert not collector.is_alive()
    eventually(lambda: not disk._thread.is_alive())
