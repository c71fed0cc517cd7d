import json
import subprocess
import sys

import jsonschema
import pytest
import torch

from driving import assert_no_block_leaked, engine_of
from serving import GPT2, eventually, together, user
from tiny_models import save_tiny
from tokenloom import LLM, GenerationError, LoadError, RequestError, SamplingParams

GREEDY = SamplingParams(max_tokens=8, temperature=0)


@pytest.fixture(scope="module")
def gpt2():
    with LLM(GPT2, device="cpu") as llm:
        yield llm


def test_gpt2_continues_a_sentence_streamed_or_not(gpt2):
    reply = gpt2.generate("The cat sat on the", GREEDY)
    assert reply.text == " floor, and the cat was still asleep"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 8)
    assert "".join(delta.text for delta in gpt2.stream("The cat sat on the", GREEDY)) == reply.text


def test_a_model_with_no_template_stops_at_the_next_turn(gpt2):
    history = [*user("Say a."), {"role": "assistant", "content": "a"}] * 3
    (choice,) = gpt2.chat([*history, *user("Say a.")], SamplingParams(max_tokens=20, temperature=0)).choices
    assert (choice.text, choice.finish_reason) == ("a", "stop")


def test_a_seed_fixes_each_choice_and_no_seed_does_not(gpt2):
    def texts(**settings):
        return [c.text for c in gpt2.generate("Once", SamplingParams(max_tokens=12, **settings)).choices]

    first, again, single = together(
        lambda: texts(seed=1, n=3), lambda: texts(seed=1, n=3), lambda: texts(seed=1)
    )
    assert first == again
    assert single == first[:1]
    assert len({*first, *texts(seed=-1), *texts(), *texts()}) == 6


def test_a_list_of_prompts_gives_the_replies_that_each_gets_alone_even_past_the_queue(tiny):
    prompts = ["a", "The cat", [5, 6, 7], "b", (8,), "c", "d"]
    with LLM(tiny("llama"), max_queue=4) as llm:
        for ask, asked in ((llm.generate, prompts), (llm.chat, [user("a"), user("b"), user("c")])):
            assert [each.choices for each in ask(asked, GREEDY)] == [
                ask(each, GREEDY).choices for each in asked
            ]
        with pytest.raises(RequestError, match=r"Item 1 .* text or a list of token ids, not None"):
            llm.generate(["a", None])
        for wrong in ({"prompt": "a"}, {"a", "b"}, torch.tensor(5)):
            with pytest.raises(RequestError, match="text or a list of token ids"):
                llm.generate(wrong)
        with pytest.raises(RequestError, match="one SamplingParams"):
            llm.generate(["a", "b"], [GREEDY, GREEDY])
        assert llm.chat(user("a"), GREEDY, tool_choice=None).choices == llm.chat(user("a"), GREEDY).choices
        with pytest.raises(RequestError, match="one prompt"):
            llm.stream(["a", "b"])


def test_tools_and_a_schema_hold_the_reply(gpt2):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    params, tool = SamplingParams(max_tokens=60, seed=0), {"name": "weather", "parameters": schema}
    for reply in (
        gpt2.chat(user("Where?"), params, schema=schema),
        *gpt2.generate(["a", "b"], params, schema=schema),
    ):
        jsonschema.validate(json.loads(reply.text), schema)
    for spelling in (tool, {"type": "function", "function": tool}):
        choice = {"type": "function", "function": {"name": "weather"}}
        (call,) = gpt2.chat(user("Is it wet?"), params, tools=[spelling], tool_choice=choice).tool_calls
        assert call.name == "weather"
        jsonschema.validate(json.loads(call.arguments), schema)
    with pytest.raises(RequestError, match=r"tools\[0\]"):
        gpt2.chat(user("Hi"), tools=[len])


def test_a_reply_ends_where_the_context_does(tiny):
    with LLM(tiny("gpt2")) as llm:
        reply = llm.generate([7] * 250, SamplingParams(max_tokens=1000, ignore_eos=True))
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (6, "length")
        with pytest.raises(RequestError, match="maximum context length is 256 tokens"):
            llm.generate([7] * 256)


def test_omitted_settings_come_from_the_generation_config(tmp_path):
    folder = save_tiny("llama", tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    with LLM(folder) as llm:

        def text(**settings):
            return llm.generate(
                "The cat", SamplingParams(max_tokens=20, seed=0, ignore_eos=True, **settings)
            ).text

        assert text() == text(temperature=0) != text(top_k=0)


def test_dropping_a_stream_cancels_it(gpt2):
    scheduler = engine_of(gpt2._service).scheduler
    stream = gpt2.stream("Once", SamplingParams(ignore_eos=True))
    next(stream)
    (sequence,) = scheduler.running.values()
    del stream
    eventually(lambda: not any(scheduler.cache.pool.holders))
    assert sequence.generated < 1000


def test_a_step_that_fails_loses_no_block_and_the_engine_goes_on(tiny, monkeypatch):
    with LLM(tiny("llama")) as llm:
        wanted, engine = llm.generate("The cat", GREEDY).text, engine_of(llm._service)
        with monkeypatch.context() as patch, pytest.raises(GenerationError, match="ZeroDivisionError"):
            patch.setattr(engine.runner.kernels, "sample", lambda *_: 1 / 0)
            llm.generate("The cat", GREEDY)
        assert_no_block_leaked(engine.scheduler.cache)
        assert llm.generate("The cat", GREEDY).text == wanted
    with pytest.raises(GenerationError, match="closed"):
        llm.generate("The cat")


CLOSING = """
import gc, sys, weakref
import psutil
gc.disable()
from tokenloom import LLM, GenerationError, RequestError, SamplingParams

llm = LLM(sys.argv[1], device="cpu", draft=sys.argv[1], speculate=2, cache_dir=sys.argv[2])
engine = llm._service._thread.engine
runners = engine.runner, engine.speculator.model.runner
parts = [engine.scheduler.cache, engine.runner.kernels, *(runner.pool.blocks for runner in runners)]
parts = [weakref.ref(part) for part in parts + [runner.decoder.embedding.table.data for runner in runners]]
del engine, runners

# What a user may well still hold: a stream that is half read, one not begun, and an error with its traceback.
half_read, unread = llm.stream("The cat", SamplingParams(ignore_eos=True)), llm.stream("The cat")
next(half_read)
llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=4, repetition_penalty=1.2))
try:
    llm.generate([-1])
except RequestError as error:
    kept = error
before = psutil.Process().memory_info().rss
llm.close()
print([type(part()).__name__ for part in parts if part() is not None])
print(before - psutil.Process().memory_info().rss)
for stream in (half_read, unread):
    try:
        list(stream)
    except GenerationError as error:
        print(error)
"""


@pytest.mark.slow
def test_closing_frees_the_model_at_once_without_the_collector(tiny, tmp_path):
    # The table is wide rather than long, so that it outweighs the logits, whose memory varies by run.
    model = tiny("llama", vocab_size=25_000, hidden_size=1024, head_dim=32, max_position_embeddings=4096)
    weights = 25_000 * 1024
    done = subprocess.run([sys.executable, "-c", CLOSING, model, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    alive, freed, *errors = done.stdout.splitlines()
    assert alive == "[]"
    assert int(freed) > 4 * weights + weights  # the model's table is fp32, and the draft's is int8
    assert errors == ["The engine has been closed. Make a new LLM."] * 2


def test_a_model_that_cannot_load_raises_load_error(tmp_path):
    with pytest.raises(LoadError, match=r"config\.json"):
        LLM(tmp_path)


@pytest.mark.slow
def test_the_api_runs_without_the_web_stack_triton_or_linux_calls(tiny):
    program = f"""
import mmap, os, sys
sys.modules.update(dict.fromkeys("fastapi pydantic uvicorn transformers triton llguidance ray".split()))
del os.sched_getaffinity, mmap.MADV_HUGEPAGE
from tokenloom import LLM, SamplingParams
llm = LLM({str(tiny("llama"))!r}, device="cpu")
print(llm.generate("Hello", SamplingParams(max_tokens=3, ignore_eos=True)).usage)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "completion_tokens=3" in done.stdout
