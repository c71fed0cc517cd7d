import math
import statistics

import pytest
import torch
from transformers import AutoTokenizer
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from driving import new_engine, picks_of, random_tokens, request
from serving import GPT2, SMOL
from tiny_models import TINY, reference_model
from tokenloom.inspector import lens
from tokenloom.model.loading import load_decoder
from tokenloom.model.quantisation import choose_formats
from tokenloom_kernels.cpu.backend import CpuKernels
from tokenloom_kernels.examples import paged_batch
from tokenloom_kernels.operands import BLOCK_SIZE, KVShape
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.checkpoint import open_checkpoint

TEXT = (
    "The lighthouse keeper climbed the 112 steps at dusk, wound the clockwork, and wrote in the log: "
    "'Wind north-west, force 6. Two ships passed.'\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)
CPU = torch.device("cpu")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def our_logprobs(model, tokens, kernels):
    """[tokens, vocabulary], from one pass."""
    checkpoint, blocks = open_checkpoint(model), math.ceil(len(tokens) / BLOCK_SIZE)
    batch = paged_batch([(len(tokens), len(tokens))], blocks)
    batch.token_ids.copy_(torch.tensor(tokens))
    batch.output_rows.resize_(len(tokens)).copy_(batch.positions)
    pool = kernels.new_pool(checkpoint.spec.memories, blocks)
    decoder = load_decoder(checkpoint, kernels, len(tokens), choose_formats(checkpoint))
    return decoder.forward(batch, pool).float().log_softmax(-1)


@torch.no_grad()
def their_logprobs(model, tokens, dtype):
    return reference_model(model, dtype)(torch.tensor([tokens])).logits[0].float().log_softmax(-1)


REAL = [pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, SMOL)]
REAL += [pytest.param(GRANITE, marks=pytest.mark.large)]


@pytest.fixture(params=[*REAL, *TINY])
def case(request, tiny):
    """A model and its prompts. Rounding may tip one choice of experts and so upset all of a prompt."""
    if request.param not in TINY:
        return request.param, [AutoTokenizer.from_pretrained(request.param)(TEXT).input_ids]
    has_experts = any(layer.experts for layer in open_checkpoint(tiny(request.param)).spec.layers)
    return tiny(request.param), [random_tokens(150, seed) for seed in range(7 if has_experts else 1)]


def test_fp32_agrees_and_bf16_errs_no_more_than_transformers_does(case):
    (model, prompts), ratios = case, []
    for tokens in prompts:
        truth = their_logprobs(model, tokens, torch.float32)
        for kernels in (ReferenceKernels(CPU, torch.float32), CpuKernels(torch.float32)):
            assert (our_logprobs(model, tokens, kernels) - truth).abs().max() < 1e-3
        ours = our_logprobs(model, tokens, CpuKernels(torch.bfloat16))
        theirs = their_logprobs(model, tokens, torch.bfloat16)
        ratios.append((ours - truth).abs().mean() / (theirs - truth).abs().mean())
    assert statistics.median(ratios) <= 1


@pytest.mark.parametrize(
    "name",
    ["gpt2", "mistral", "qwen3-yarn", "qwen3-moe", "gpt-oss", "gemma4-small", "qwen3_5", "qwen3_5_moe"],
)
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


@pytest.mark.parametrize("name", ["granitemoe", "gpt-oss-mxfp4", "gemma4-small", "gemma4-experts"])
@torch.no_grad()
def test_the_lens_shows_the_attention_and_the_last_layers_scores_of_transformers(tiny, name):
    tokens = random_tokens(50, seed=2)
    look = lens.look(new_engine(tiny(name), torch.float32).runner.decoder, tokens)
    truth = reference_model(tiny(name))(torch.tensor([tokens]), output_attentions=True)
    assert len(look.logits) == len(truth.attentions)
    assert (look.logits[-1] - truth.logits[0, -1]).abs().max() < 1e-3
    for ours, theirs in zip(look.attention, truth.attentions, strict=True):
        assert (ours - theirs[0]).abs().max() < 1e-4


def test_a_head_is_turned_in_part_as_in_gpt_neox():
    kernels, batch = ReferenceKernels(CPU, torch.float32), paged_batch([(9, 9)], 1)
    heads, angles = torch.randn(9, 3, 40), torch.randn(9, 5)
    (memory,) = kernels.new_pool([KVShape(1, 40)], 1).layers
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    queries = kernels.rotate_and_store(heads.flatten(1), memory, batch, table, None)
    query, twice = heads[None, None, :, 0], angles.repeat(1, 2)[None]
    torch.testing.assert_close(queries, apply_rotary_pos_emb(query, query, twice.cos(), twice.sin())[0][0, 0])
