"""Models with states or windows behind a real server: what is computed again, and in what memory."""

import json
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest
import torch
from tokenizers import AddedToken, Tokenizer

from driving import new_engine, picks_of, random_tokens, request, run
from scripted import EACH, TAGS, Script, template
from serving import CHAT, TEXT, function, serve_here, user
from tiny_models import save_tiny
from tokenloom.cache.prefix import shared_length
from tokenloom.core.caches import memories_of
from tokenloom.core.sizing import pages_for_sequence
from tokenloom.options import Options
from tokenloom.service.service import Service
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.synthetic import spec_of

# As in Qwen3.5, every reply opens a thought, and only the thoughts since the user last spoke are shown again.
THOUGHT = (
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
)
TEMPLATE = template(
    EACH + "<tool_call>\nONE}\n</tool_call>{% endfor %}", thought=THOUGHT, end="{{ '<think>\\n' }}"
)
TOOLS = [function("read", {"page": {"type": "integer"}})]


@pytest.fixture(scope="module")
def agent_model(tmp_path_factory):
    folder = save_tiny(
        "qwen3_5", tmp_path_factory.mktemp("hybrid"), vocab_size=336, max_position_embeddings=4096
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in TAGS["hermes"]])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@contextmanager
def serving(model, **options):
    with closing(Service(model, Options(device="cpu", **options))) as service, serve_here(service) as server:
        server.service = service
        yield server


def take_turn(server, script, history, turn):
    """The model calls a tool in two turns of three, and then answers. Gives the prompt and the text."""
    call = json.dumps({"name": "read", "arguments": {"page": turn}})
    said = "It was the cat." if turn % 3 == 2 else f"<tool_call>\n{call}\n</tool_call>"
    script.text = f"The next page may say who sat on the mat.\n</think>\n\n{said}"
    prompt = server.ok("/tokenize", messages=history, tools=TOOLS)["tokens"]
    reply = server.ok(CHAT, messages=history, tools=TOOLS, max_tokens=200)
    history.append(message := reply["choices"][0]["message"])
    if turn % 3 == 2:
        history += user(f"And who sat there on day {turn}?")
    else:
        history.append(
            {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "A dog ran."}
        )
    return prompt, prompt + server.service.prompts.tokenizer.encode(script.text), reply["prefix_cache"]


def test_no_turn_of_an_agent_computes_16_tokens_that_are_unchanged_even_across_a_restart(
    agent_model, tmp_path
):
    history = [{"role": "system", "content": "You read the pages of a book."}, *user("Who sat on the mat?")]
    known, reasons = [], set()
    for turns in (range(11), range(11, 23)):
        with serving(agent_model, cache_dir=str(tmp_path), kv_cache_tokens=3584) as server:
            script = Script(server.service)
            for turn in turns:
                prompt, whole, cache = take_turn(server, script, history, turn)
                assert cache["computed_tokens"] <= len(prompt) - shared_length(prompt, known) + 16
                known = whole
                reasons.add(cache["miss_reason"])
    assert reasons == {"new_prompt", "rerendered", None} and len(known) > 1500


def test_a_miss_says_when_the_tokens_matched_but_no_snapshot_was_kept(agent_model):
    with serving(agent_model) as server:
        first = random_tokens(900, seed=1)
        prompts = [first, [*first[:800], 5, 5], [*first[:800], 6, 6]]
        _, second, third = (server.ok(TEXT, prompt=each, max_tokens=1)["prefix_cache"] for each in prompts)
        assert (second["cached_tokens"], second["miss_reason"]) == (512, "no_snapshot")
        assert second["diverged_at"]["token"] == third["cached_tokens"] == 800
        assert server.metric("prefix_cache_misses_total", reason="no_snapshot") == 1
        assert server.metric("kv_blocks", state="in_use") == 0 < server.metric("kv_blocks", state="cached")

        for hour in (1, 2):
            system = {
                "role": "system",
                "content": f"{'The cat sat. ' * 20}It is {hour}. {'A dog ran. ' * 60}",
            }
            reply = server.ok(CHAT, messages=[system, *user("Who sat?")], max_tokens=1)
        assert reply["prefix_cache"]["miss_reason"] == "system_prompt_changed"


def test_the_inspector_shows_attention_only_in_the_layers_that_have_it(agent_model):
    with serving(agent_model) as server:
        layers = [
            server.ok("/inspect/attention", tokens=[5, 6, 7], layer=layer)["heads"] for layer in range(4)
        ]
        assert list(map(bool, layers)) == [False, False, False, True]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-small"])
def test_a_step_that_fails_after_it_has_run_is_run_again_with_the_same_bits(tiny, name, monkeypatch):
    asked = [request(random_tokens(9, seed) * 9, 30, seed) for seed in range(3)]
    engine, steps = new_engine(tiny(name), max_step_tokens=40, speculate="3"), iter(range(1000))
    learn = engine.speculator.learn
    monkeypatch.setattr(
        engine.speculator, "learn", lambda *given: learn(*given) if next(steps) % 3 else 1 / 0
    )
    assert picks_of(engine, *asked) == picks_of(new_engine(tiny(name), speculate="off"), *asked)


@pytest.mark.parametrize(("target", "draft"), [("qwen3_5",) * 2, ("gemma4-small",) * 2, ("llama", "qwen3_5")])
def test_a_draft_with_states_or_windows_changes_no_bit_and_reads_each_token_once(tiny, target, draft):
    engine, plain = (
        new_engine(tiny(target), draft=tiny(draft), speculate="4"),
        new_engine(tiny(target), speculate="off"),
    )
    engine.speculator.drafters.clear()
    runner, starts = engine.speculator.model.runner, []
    forward = runner.forward
    runner.forward = lambda chunks: starts.extend(chunk.start for chunk in chunks) or forward(chunks)
    asked = [request(random_tokens(length, length), 40, length) for length in (5, 120, 70)]
    results = run(engine, *asked)
    assert [picks for picks, _ in results] == picks_of(plain, *asked)
    assert starts.count(0) == len(asked)
    accepted, drafted = (
        sum(getattr(outcome, name) for _, outcome in results) for name in ("accepted", "drafted")
    )
    assert drafted > 0 and (draft != target or accepted > 0.6 * drafted)

    starts.clear()
    run(engine, request([*asked[1].prompt[:-3], 5, 6, 7, 8]))
    assert min(starts) >= 96


def test_a_long_text_runs_in_a_third_of_the_pool_that_full_keys_and_values_would_take(tiny):
    layers = {"num_hidden_layers": 6, "layer_types": [*["sliding_attention"] * 5, "full_attention"]}
    model = tiny("gemma4-unified", max_position_embeddings=4096, **layers)
    engine, asked = (
        new_engine(model, kv_cache_tokens=1300, max_context=4096),
        request(random_tokens(4000, seed=1)),
    )
    ((picks, _),), ((again, outcome),) = run(engine, asked), run(engine, replace(asked))
    assert [picks] == [again] == picks_of(new_engine(model), asked) and outcome.cached_tokens == 3999


@pytest.mark.parametrize("step_tokens", [384, 2048])
def test_32000_tokens_of_gemma_need_under_a_third_of_the_memory_of_full_keys_and_values(step_tokens):
    kernels, spec = ReferenceKernels(torch.device("cpu"), torch.bfloat16), spec_of("gemma4-26b-a4b")
    layout = kernels.lay_out(memories_of(spec, Options()))
    full = 32_000 * 2 * 2 * (25 * 8 * 256 + 5 * 2 * 512)
    assert pages_for_sequence(layout, 32_000, step_tokens) * layout.page_bytes < full / 3


@pytest.mark.parametrize("name", ["llama", "gemma4-small", "qwen3_5"])
def test_int8_keys_and_values_come_back_from_disk_and_are_never_taken_for_floats(tiny, tmp_path, name):
    def once(kv_dtype):
        with closing(new_engine(tiny(name), cache_dir=str(tmp_path), kv_dtype=kv_dtype)) as engine:
            ((picks, outcome),) = run(engine, request(random_tokens(100, seed=1)))
            return picks, outcome.cached_tokens

    (floats, _), (cold, cached), warm = once("auto"), once("int8"), once("int8")
    assert (cached, warm) == (0, (cold, 99)) and cold != floats
