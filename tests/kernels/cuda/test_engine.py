"""The whole engine on the Triton kernels."""

import gc
import weakref
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

pytest.importorskip("triton")

from driving import new_engine, picks_of, random_tokens, request, run
from mixed_model import mixed_model
from on_triton import DEVICE, HALF, triton_kernels
from tape import tape_capture, watching
from tiny_models import TINY, reference_model
from tokenloom import LLM, LoadError, SamplingParams
from tokenloom.core.build import build_engine
from tokenloom.decoding.drafter import Offer
from tokenloom.options import Options
from tokenloom_kernels.cuda.graphs import collector_paused, graph_capture
from tokenloom_kernels.cuda.loops import INTERPRETED
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.synthetic import RandomWeights, spec_of

pytestmark = pytest.mark.slow

SMALL = {"kv_cache_tokens": 256, "max_step_tokens": 32}
LIGHT = (
    {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    if INTERPRETED
    else {}
)


def requests(tokens=3):
    return [request(random_tokens(length, seed=length), tokens, top_p=0.9) for length in (35, 5)]


def tokens_of(replies):
    return [[pick.token for pick in picks] for picks in replies]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_references_tokens_come_out_cold_and_cached(tiny, name):
    reference = new_engine(tiny(name), kernels=ReferenceKernels(DEVICE, torch.float32), **SMALL)
    expected = tokens_of(picks_of(reference, *requests()))
    engine = new_engine(tiny(name), kernels=triton_kernels(torch.float32), **SMALL)
    for cached in (0, 34):
        replies, outcomes = zip(*run(engine, *requests()), strict=True)
        assert (tokens_of(replies), outcomes[0].cached_tokens) == (expected, cached)


@pytest.mark.parametrize("name", ["qwen3-yarn"] if INTERPRETED else TINY)
@torch.no_grad()
def test_log_probabilities_err_little_more_than_those_of_transformers(tiny, name):
    prompt, steps = random_tokens(30, seed=1), 6 if INTERPRETED else 60
    engine = new_engine(tiny(name), kernels=triton_kernels(graphs=not INTERPRETED), **SMALL)
    (picks,) = picks_of(engine, request(prompt, steps, logprobs=5))
    text = torch.tensor([prompt + [pick.token for pick in picks]], device=DEVICE)
    top = torch.tensor([pick.top for pick in picks], device=DEVICE)
    load = reference_model if TINY[name].mxfp4 else AutoModelForCausalLM.from_pretrained
    truth, theirs = (
        load(tiny(name), dtype=dtype)
        .to(DEVICE)(text)
        .logits[0, len(prompt) - 1 : -1]
        .float()
        .log_softmax(-1)
        .gather(1, top[..., 0].long())
        for dtype in (torch.float32, HALF)
    )
    assert (top[..., 1] - truth).abs().mean() < 1.5 * (theirs - truth).abs().mean()


def test_graphs_replay_rightly_on_new_inputs(tiny):
    options = {"kv_cache_tokens": 256, "max_step_tokens": 4 if INTERPRETED else 256}
    eager, graphed = (
        new_engine(tiny("llama", **LIGHT), kernels=triton_kernels(exact=True, graphs=graphs), **options)
        for graphs in (False, True)
    )
    assert len(graphed.runner.recordings) >= 5
    asked = [request(random_tokens(length, seed=length), 2 + length % 3) for length in (6, 2, 1)]
    assert picks_of(graphed, *asked) == picks_of(eager, *asked)


@pytest.mark.parametrize("name", ["tiny-gpt-oss", "tiny-gemma4"])
def test_exact_graphs_with_experts_score_as_the_reference_does_and_as_each_request_does_alone(name):
    weights = RandomWeights(spec_of(name), DEVICE)
    asked = [request(random_tokens(length, seed=length), 2, temperature=0) for length in (1, 2)]

    def engine(kernels):
        return build_engine(
            weights, kernels, Options(kv_cache_tokens=128, max_step_tokens=4, speculate="off")
        )

    kernels = triton_kernels(exact=True, graphs=True)
    if INTERPRETED:  # one graph is quicker to record, and both steps leave some of it to padding
        kernels.recorded_shapes = lambda largest: [largest]
    together = picks_of(engine(kernels), *asked)
    assert picks_of(engine(triton_kernels(exact=True)), asked[1]) == together[1:]
    # In 16 bits a near tie may go to another expert, which on a GPU is not rare.
    found = together if INTERPRETED else picks_of(engine(triton_kernels(torch.float32, graphs=True)), *asked)
    expected = picks_of(engine(ReferenceKernels(DEVICE, torch.float32)), *asked)
    assert tokens_of(found) == tokens_of(expected)
    for picks, truths in zip(found, expected, strict=True):
        assert [pick.logprob for pick in picks] == pytest.approx([pick.logprob for pick in truths], abs=1e-2)


def test_exact_replies_are_the_same_alone_batched_chunked_cached_and_preempted(tiny):
    lengths, tokens = ((30, 31), 4) if INTERPRETED else ((1300, 1, 33, 600, 511, 90), 70)
    model = tiny("llama", max_position_embeddings=2048, **LIGHT)
    asked = [request(random_tokens(length, seed=length), tokens, top_p=0.9) for length in lengths]

    def engine(graphs=not INTERPRETED, kv_cache_tokens=8192, **options):
        kernels = triton_kernels(exact=True, graphs=graphs)
        return new_engine(model, kernels=kernels, kv_cache_tokens=kv_cache_tokens, **options)

    plain = engine(graphs=False, prefix_cache=False)
    alone = [picks_of(plain, one)[0] for one in asked]
    tight = engine(kv_cache_tokens=64 if INTERPRETED else 1440, max_step_tokens=19)
    assert picks_of(tight, *asked) == alone
    assert tight.scheduler.preemptions
    roomy = engine()
    assert picks_of(roomy, *asked) == picks_of(roomy, *asked) == alone


def test_a_hybrid_with_int8_keys_and_values_replies_alike_cold_cached_and_speculated():
    spec = spec_of("tiny-qwen3.5")
    weights = RandomWeights(replace(spec, layers=spec.layers[-2:]), DEVICE)  # a state, then attention
    first, tokens = ([5, 6, 7], 4) if INTERPRETED else (random_tokens(700, seed=1), 40)
    asked = request([*first, 8, 9], tokens)

    def engine(graphs=not INTERPRETED, **options):
        options = Options(kv_cache_tokens=1024, kv_dtype="int8", **options)
        return build_engine(weights, triton_kernels(exact=True, graphs=graphs), options)

    (cold,) = picks_of(engine(graphs=False, speculate="off", prefix_cache=False), asked)

    class OneRight:
        """Its second guess is wrong, so the sequence goes on from a state in the middle of a step."""

        def read_ahead(self, *arguments):
            return 1.0

        def offer(self, sequence, most, least_chance):
            done = len(sequence.tokens) - len(asked.prompt)
            right, wrong = (pick.token for pick in [*cold, cold[0]][done : done + 2])
            return Offer("one right", [right, wrong ^ 1][:most], [1.0, 1.0][:most])

    guessing = engine(speculate=2, max_step_tokens=4 if INTERPRETED else 96)
    run(guessing, request(first, 1))
    guessing.speculator.drafters = [OneRight()]
    ((picks, outcome),) = run(guessing, asked)
    assert (picks, outcome.cached_tokens) == (cold, len(first))
    assert outcome.drafted > outcome.accepted > 0


def test_speculation_changes_no_bit(tiny):
    model, asked = (
        tiny("llama", **LIGHT),
        request([5, 6, 7] * 3, 5 if INTERPRETED else 100, presence_penalty=1),
    )
    plain, guessing = (
        new_engine(model, kernels=triton_kernels(exact=True, graphs=not INTERPRETED), **SMALL, **options)
        for options in ({"speculate": "off"}, {"speculate": 3, "draft": model})
    )
    ((picks, outcome),) = run(guessing, asked)
    assert [picks] == picks_of(plain, asked)
    assert outcome.accepted == outcome.drafted > 0


@pytest.mark.skipif(not INTERPRETED, reason="a real capture fails on any synchronisation")
def test_a_decode_step_reads_the_device_once_at_its_end(tiny):
    engine = new_engine(tiny("llama"), kernels=triton_kernels(), **SMALL)
    engine.scheduler.add(request([5, 6], top_k=5, top_p=0.9, repetition_penalty=1.1))
    engine.step()
    with watching() as watch:
        engine.step()
    assert watch.reads == ["tolist"]
    with pytest.raises(RuntimeError, match="host read"):
        tape_capture(lambda: torch.ones(1).item())


def test_a_wrong_kernel_stops_the_start_and_names_the_way_round(tiny):
    kernels = triton_kernels()
    kernels.self_test, right = True, kernels.add_norm
    kernels.add_norm = lambda *arguments: 1.1 * right(*arguments)
    with pytest.raises(LoadError, match=r"add_norm kernel fails.*--kernels reference"):
        new_engine(tiny("llama"), kernels=kernels, **SMALL)


@pytest.mark.parametrize("capture", [lambda run: 1 / 0, lambda run: run() is None or (lambda: None)])
def test_a_graph_that_fails_or_is_stale_stops_the_start(tiny, monkeypatch, capture):
    monkeypatch.setattr("tokenloom.core.build.require_kernels", lambda *arguments: None)
    kernels = triton_kernels()
    kernels.self_test, kernels._capture = True, capture
    with pytest.raises(LoadError, match="--no-cuda-graphs"):
        new_engine(tiny("llama"), kernels=kernels, kv_cache_tokens=64, max_step_tokens=1)


@pytest.mark.skipif(INTERPRETED, reason="it takes real graphs")
def test_a_capture_survives_garbage_that_holds_a_graph():
    x, capture = torch.zeros(8, device=DEVICE), graph_capture()
    x.add_(0)
    held = [[graph_capture()(lambda: x.add_(1))]]  # not a sibling, which the capture would keep alive
    held[0].append(held[0])  # a cycle, which only the collector frees

    def run():
        held.clear()
        kept = [[] for _ in range(300_000)]  # enough new objects to set off a full collection
        x.add_(len(kept))

    capture(run)()
    assert x.tolist() == [300_000] * 8


@pytest.mark.skipif(INTERPRETED, reason="it takes real graphs")
def test_a_graph_keeps_its_cublas_workspace_when_another_is_destroyed():
    x, weight = (torch.randn(rows, 32768, device=DEVICE, dtype=HALF) for rows in (64, 640))  # a split sum
    out, capture = x @ weight.T, graph_capture()
    expected = out.clone()
    kept, dropped = (capture(lambda: out.copy_(x @ weight.T)) for _ in range(2))
    del dropped
    torch.cuda.empty_cache()
    bystanders = [torch.ones(2**25, dtype=torch.uint8, device=DEVICE) for _ in range(4)]
    out.zero_()
    kept()
    torch.testing.assert_close(out, expected, atol=8, rtol=2e-2)
    assert all(bystander.all() for bystander in bystanders)


def test_closing_an_llm_returns_its_memory_without_the_collector(tiny, monkeypatch):
    def taken():
        if INTERPRETED:
            return 0
        torch._C._cuda_clearCublasWorkspaces()  # PyTorch keeps one for the process, whoever made it
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    kernels, model = triton_kernels(graphs=True), tiny("llama", **LIGHT)  # which outlive the LLM here
    monkeypatch.setattr("tokenloom.service.sources.open_kernels", lambda *arguments: kernels)
    gc.collect()
    before = taken()
    with collector_paused():
        tokens, step = (64, 2) if INTERPRETED else (2**19, 64)
        llm = LLM(model, kv_cache_tokens=tokens, max_step_tokens=step)
        llm.generate([5, 6], SamplingParams(max_tokens=2))
        runner = llm._service._thread.engine.runner
        held = [runner.pool.blocks, runner.decoder.head.matrix.data, *kernels._results.values()]
        held = [weakref.ref(each) for each in (*held, *runner.recordings.values())]
        assert INTERPRETED or taken() > before + runner.pool.blocks.nbytes // 2
        del runner
        llm.close()
        assert [each for each in held if each() is not None] == []
        # The blocks that other tests' leftovers share with ours can't go back, and small ones are 2 MB.
        assert taken() <= before + 2**22


@pytest.mark.skipif(INTERPRETED, reason="it takes a card's memory")
def test_an_engine_that_sizes_its_own_pool_starts_and_serves_within_the_memory_it_may_take(tiny, monkeypatch):
    allowed, model = 2**30 + 2**29, tiny("llama", vocab_size=128_000)  # logits are most of a step's memory
    monkeypatch.setattr("tokenloom.core.build.free_memory", lambda *arguments: allowed)
    kernels = triton_kernels(graphs=True)
    kernels.self_test = True
    monkeypatch.setattr("tokenloom.core.build.require_kernels", lambda *arguments: None)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    with closing(new_engine(model, kernels=kernels)) as engine:
        run(engine, *(request([5, 6, token], 3, top_p=0.9) for token in range(256)))
        assert engine.runner.pool.blocks.nbytes > allowed // 3
    # By default a tenth of the free memory is left over, and that is all the margin there is.
    assert torch.cuda.max_memory_reserved() - before < allowed / Options().gpu_memory_fraction


def test_blocks_come_back_from_the_disk_bit_for_bit(tiny, tmp_path):
    asked, found = request(random_tokens(35, seed=1), 3), []
    for _ in range(2):
        kernels = triton_kernels(exact=True, graphs=not INTERPRETED)
        engine = new_engine(tiny("llama", **LIGHT), kernels=kernels, cache_dir=tmp_path, **SMALL)
        with closing(engine):
            found += run(engine, asked)
    (cold, cold_outcome), (warm, warm_outcome) = found
    assert (cold_outcome.cached_tokens, warm_outcome.cached_tokens, warm) == (0, 34, cold)


def test_running_out_of_memory_names_the_options_to_lower(tiny):
    def refuse(*arguments):
        raise torch.OutOfMemoryError

    kernels = triton_kernels()
    kernels.new_pool = refuse
    with pytest.raises(LoadError, match="Lower --gpu-memory-fraction, --kv-cache-tokens"):
        new_engine(tiny("llama"), kernels=kernels, **SMALL)


def test_int8_gives_the_references_tokens_alone_or_batched(tiny):
    model, options = (
        tiny("llama", tie_word_embeddings=True, **LIGHT),
        SMALL | {"quantize": "int8", "prefix_cache": False},
    )
    reference = new_engine(model, kernels=ReferenceKernels(DEVICE, torch.float32), **options)
    engine = new_engine(model, kernels=triton_kernels(torch.float32, exact=True), **options)
    together = picks_of(engine, *requests())
    assert tokens_of(together) == tokens_of(picks_of(reference, *requests()))
    assert picks_of(engine, requests()[1]) == together[1:]


def test_layers_that_differ_in_heads_rotary_and_window_score_as_transformers_does():
    mixed, prompt = mixed_model(), random_tokens(20, seed=1)
    engine = build_engine(mixed, triton_kernels(torch.float32), Options(**SMALL))
    (picks,) = picks_of(engine, request(prompt, 2))
    reply = [pick.token for pick in picks]
    truth = mixed.logprobs(prompt + reply)[len(prompt) - 1 : -1]
    assert [pick.logprob for pick in picks] == pytest.approx(truth[range(2), reply].tolist(), abs=1e-3)
