import math

import pytest
import torch
from transformers import AutoTokenizer

from driving import new_engine, picks_of, random_tokens, request
from serving import GPT2, SMOL
from tiny_models import TINY, reference_model
from tokenloom.model.loading import load_decoder
from tokenloom.model.quantisation import choose_formats
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.examples import paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.checkpoint import open_checkpoint

TEXT = (
    "The lighthouse keeper climbed the 112 steps at dusk, wound the clockwork, and wrote in the log: "
    "'Wind north-west, force 6. Two ships passed.'\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)
CPU = torch.device("cpu")


def our_logprobs(model, tokens, kernels):
    """[tokens, vocabulary], from one pass."""
    checkpoint, blocks = open_checkpoint(model), math.ceil(len(tokens) / BLOCK_SIZE)
    batch = paged_batch([(len(tokens), len(tokens))], blocks)
    batch.token_ids.copy_(torch.tensor(tokens))
    batch.output_rows.resize_(len(tokens)).copy_(batch.positions)
    pool = kernels.new_pool(checkpoint.spec.kv_shapes, blocks)
    decoder = load_decoder(checkpoint, kernels, len(tokens), choose_formats(checkpoint))
    return decoder.forward(batch, pool).float().log_softmax(-1)


@torch.no_grad()
def their_logprobs(model, tokens, dtype):
    return reference_model(model, dtype)(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


@pytest.fixture(params=[*(pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, SMOL)), *TINY])
def case(request, tiny):
    if request.param in TINY:
        return tiny(request.param), random_tokens(150, seed=0)
    return request.param, AutoTokenizer.from_pretrained(request.param)(TEXT).input_ids


def test_fp32_agrees_and_bf16_errs_no_more_than_transformers_does(case):
    truth = their_logprobs(*case, torch.float32)
    for kernels in (ReferenceKernels(CPU, torch.float32), CpuKernels(torch.float32)):
        assert (our_logprobs(*case, kernels) - truth).abs().max() < 1e-3
    ours, theirs = our_logprobs(*case, CpuKernels(torch.bfloat16)), their_logprobs(*case, torch.bfloat16)
    assert (ours - truth).abs().mean() <= (theirs - truth).abs().mean()


@pytest.mark.parametrize("name", ["gpt2", "mistral", "qwen3-yarn"])
def test_the_engine_decodes_as_transformers_scores(tiny, name):
    prompt = random_tokens(50, seed=1)
    engine = new_engine(tiny(name), torch.float32, max_step_tokens=16)
    (picks,) = picks_of(engine, request(prompt, 40, temperature=0))
    reply = [pick.token for pick in picks]
    truth = their_logprobs(tiny(name), prompt + reply, torch.float32)[len(prompt) - 1 : -1]
    assert reply == truth.argmax(-1).tolist()
    for pick, row in zip(picks, truth, strict=True):
        assert [token for token, _ in pick.top] == row.topk(3).indices.tolist()
        assert [logprob for _, logprob in pick.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert pick.logprob == pick.top[0][1]
