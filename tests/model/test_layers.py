"""Layers may differ from one another, and a new kind needs no change to the decoder."""

from dataclasses import dataclass, replace

import pytest
import torch

from driving import picks_of, random_tokens, request, run
from mixed_model import mixed_model
from tokenloom.core.build import build_engine
from tokenloom.inspector import lens
from tokenloom.model import loading
from tokenloom.model.quantisation import choose_formats, weight_bytes
from tokenloom.options import Options
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.formats import FLOAT, INT8
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.spec import Module
from tokenloom_weights.synthetic import RandomWeights, spec_of

CPU = torch.device("cpu")
PROMPT = random_tokens(70, seed=1)


@pytest.fixture(scope="module")
def mixed():
    return mixed_model()


def engine_for(weights, kernels=None, **options):
    return build_engine(
        weights, kernels or CpuKernels(torch.float32), Options(kv_cache_tokens=256, **options)
    )


@pytest.mark.parametrize("kernels", [None, ReferenceKernels(CPU, torch.float32)], ids=["cpu", "reference"])
def test_layers_with_their_own_heads_rotary_and_window_decode_as_transformers_does(mixed, kernels):
    (picks,) = picks_of(engine_for(mixed, kernels, max_step_tokens=24), request(PROMPT, 30))
    reply = [pick.token for pick in picks]
    truth = mixed.logprobs(PROMPT + reply)[len(PROMPT) - 1 : -1]
    assert [pick.logprob for pick in picks] == pytest.approx(truth[range(30), reply].tolist(), abs=1e-3)


def test_blocks_of_such_layers_are_copied_and_come_back_from_disk(mixed, tmp_path):
    branch = [*PROMPT[:45], 5, 6]
    cold = picks_of(engine_for(mixed, prefix_cache=False), request(PROMPT), request(branch))
    for cached in ([0, 45], [69, 46]):
        engine = engine_for(mixed, cache_dir=str(tmp_path))
        replies = [run(engine, request(prompt))[0] for prompt in (PROMPT, branch)]
        engine.close()
        assert [picks for picks, _ in replies] == cold
        assert [outcome.cached_tokens for _, outcome in replies] == cached


def test_the_lens_shows_each_layers_own_heads(mixed):
    look = lens.look(engine_for(mixed).runner.decoder, PROMPT)
    assert [len(layer) for layer in look.attention] == [4, 3, 2, 6]
    assert (look.logits[-1].log_softmax(0) - mixed.logprobs(PROMPT)[-1]).abs().max() < 1e-3


def test_a_new_kind_of_mlp_needs_only_a_spec_a_loader_and_a_line_in_the_table(monkeypatch):
    @dataclass(frozen=True)
    class OneMatrixSpec:
        parts = ()

        def modules(self, hidden):
            return {"only": Module((hidden,), hidden)}

    def load(spec, read):
        matrix = read.matrix("only")
        return lambda ops, x, rows: ops.linear(x, matrix)

    monkeypatch.setitem(loading.MLPS, OneMatrixSpec, load)
    usual = spec_of("tiny-llama")
    new = replace(usual, layers=(usual.layers[0], replace(usual.layers[1], mlp=OneMatrixSpec())))

    def logprobs(spec, kernels=None):
        (picks,) = picks_of(engine_for(RandomWeights(spec, CPU), kernels), request(PROMPT))
        return [pick.logprob for pick in picks]

    assert logprobs(new) == pytest.approx(logprobs(new, ReferenceKernels(CPU, torch.float32)), abs=1e-3)
    assert logprobs(new) != pytest.approx(logprobs(usual), abs=1e-3)


@pytest.mark.parametrize(("quantize", "format"), [("none", FLOAT), ("int8", INT8)])
def test_matrices_name_their_format_and_take_the_memory_that_was_foreseen(quantize, format):
    spec = spec_of("tiny-gpt2")  # with widths that need no padding
    weights = RandomWeights(replace(spec, vocab_size=320), CPU)
    decoder = engine_for(weights, quantize=quantize).runner.decoder
    matrices = [decoder.head.matrix]
    for layer in decoder.layers:
        matrices += [layer.mixer.qkv, layer.mixer.out, layer.mlp.up, layer.mlp.down]
    assert ({matrix.format for matrix in matrices}, decoder.positions.format) == ({format}, FLOAT)
    taken = sum(matrix.data.nbytes for matrix in [*matrices, decoder.positions])
    assert weight_bytes(weights.spec, choose_formats(weights, quantize), torch.float32) == taken
