"""The guide's scripts run, and give the engine's tokens."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, quantize
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from gguf_models import twin_of
from serving import GPT2
from tokenloom import LLM, SamplingParams
from tokenloom.cache import resuming
from tokenloom_kernels.reference import ReferenceKernels

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[1] / "docs/guide"
TEXT = "Rain fell on the roof, and rain fell on the road, and rain"
GREEDY = SamplingParams(max_tokens=16, temperature=0, ignore_eos=True, logprobs=5, speculate=False)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

REUSING, GUESSING = {"prefix_hashing.py", "tiny_server.py"}, {"speculation.py", "tiny_server.py"}
OTHER_WEIGHTS = {"four_bits.py", "experts.py", "state.py"}


def run(script, *arguments):
    return subprocess.check_output([sys.executable, GUIDE / script, *arguments], text=True)


def replies_in(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("[")]


def ids_of(reply):
    return [token.id for token in reply.choices[0].tokens]


@pytest.fixture
def chapter(monkeypatch):
    """Gives a script's names. What it imports from other chapters is forgotten afterwards."""
    monkeypatch.syspath_prepend(GUIDE)
    yield lambda script: runpy.run_path(GUIDE / script)
    for path in GUIDE.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture(scope="module")
def expected():
    with LLM(GPT2, device="cpu") as llm:
        return ids_of(llm.generate(TEXT, GREEDY))


@pytest.mark.parametrize("script", sorted({path.name for path in GUIDE.glob("*.py")} - OTHER_WEIGHTS))
def test_a_chapter_gives_the_engines_tokens(script, expected):
    output = run(script, TEXT)
    assert json.loads(output.splitlines()[-1]) == expected
    assert re.findall(r"Found (\d+)", output) == (["0", "12"] if script in REUSING else [])
    runs = [int(count) for count in re.findall(r"16 tokens in (\d+) runs", output)]
    assert (bool(runs) and max(runs) < 16) == (script in GUESSING)


def test_the_4_bit_chapter_gives_the_engines_tokens_on_a_q4_0_file(chapter, expected, tmp_path):
    twin = twin_of(gpt2_folder(tmp_path))
    path = twin.write(tmp_path / "gpt2.gguf", {"token_embd": "F32", "position_embd": "F32", "": "Q4_0"})
    # The other kernels also round the activations.
    with LLM(path, device="cpu", kernels="reference", kv_cache_tokens=64) as llm:
        rounded = ids_of(llm.generate(TEXT, GREEDY))
    path.unlink()
    output = run("four_bits.py", TEXT)
    assert replies_in(output) == [expected, rounded]
    assert rounded != expected
    assert "340 MB became 48 MB" in output

    four_bits = chapter("four_bits.py")
    matrix = four_bits["WEIGHTS"][four_bits["MATRICES"][0]]
    scales, pairs = four_bits["pack"](matrix)
    in_a_file = quantize(matrix.T, GGMLQuantizationType.Q4_0)
    assert np.hstack([scales.view(np.uint8), pairs]).tobytes() == in_a_file.tobytes()


def gpt2_folder(folder):
    """GPT-2's files, with each merge written as a pair, which is how `twin_of` reads them."""
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(hf_hub_download(GPT2, name))
    Tokenizer.from_file(hf_hub_download(GPT2, "tokenizer.json")).save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("released", [False, pytest.param(True, marks=pytest.mark.large)])
def test_the_experts_chapter_makes_the_engines_choices(released, tiny, monkeypatch):
    # With its usual multipliers, the tiny model would repeat its last token whatever its layers did.
    model = GRANITE if released else tiny("granitemoe", embedding_multiplier=0.5, residual_multiplier=0.9)
    choices, route = [], ReferenceKernels.route

    def noting(*arguments):
        routes = route(*arguments)
        choices.append(torch.searchsorted(routes.starts, routes.places, right=True) - 1)  # [tokens, chosen]
        return routes

    with LLM(model, device="cpu", dtype="fp32", kernels="reference", kv_cache_tokens=256) as llm:
        monkeypatch.setattr(ReferenceKernels, "route", noting)
        reply = llm.generate(TEXT, GREEDY)
    output = run("experts.py", TEXT, "--model", model)
    assert replies_in(output) == [ids_of(reply)]
    assert [json.loads(each) for each in re.findall(r"chose (\[.*\])", output)] == choices[0].tolist()
    last_run = choices[-len(choices) // GREEDY.max_tokens :]
    assert f"the last run {sum(len(layer.unique()) for layer in last_run)}." in output


def test_the_state_chapter_gives_a_hybrids_tokens_and_resumes_where_the_engine_does(
    chapter, tmp_path, monkeypatch
):
    state = chapter("state.py")
    prompt = state["TOKENIZER"].encode(TEXT).ids
    monkeypatch.setattr(resuming, "INTERVAL", state["INTERVAL"])
    with LLM(save_as_a_hybrid(state, tmp_path), device="cpu", kv_cache_tokens=4096) as llm:
        first, second = llm.generate(prompt, GREEDY), llm.generate(prompt[:-2], GREEDY)
    output = run("state.py", TEXT)
    assert replies_in(output) == [ids_of(first), ids_of(second)]
    assert re.findall(r"Found (\d+)", output) == ["0", "8"]
    assert [first.usage.cached_tokens, second.usage.cached_tokens] == [0, 8]
    assert replies_in(run("state.py", state["TOKENIZER"].decode(prompt[:-2])))[0] == ids_of(second)

    # A wrong rate would seldom change the best token, so compare the runners-up too.
    now = state["EMPTY"]
    for token in prompt + ids_of(first)[:-1]:
        now = state["take_in"](now, token)
    best = first.choices[0].tokens[-1].top
    ours, theirs = state["logits"](now)[[token.id for token in best]], [token.logprob for token in best]
    assert spread(ours) == pytest.approx(spread(theirs), abs=1e-3)


def spread(scores):
    """From 0 for the first to 1 for the last, since the engine's norms change the logits' scale."""
    return [(score - scores[0]) / (scores[-1] - scores[0]) for score in scores]


def save_as_a_hybrid(state, folder):
    """The chapter's model in Qwen3.5's architecture. Its attention layer and its MLPs add nothing.

    The stream has three parts: the signs of the token's row, ones to stand in for biases, and the result.
    """
    rows, size = torch.from_numpy(state["ROWS"]), state["SIZE"]
    config = {"model_type": "qwen3_5_text", "vocab_size": len(rows), "hidden_size": 3 * size}
    config |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 32}
    config |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_conv_kernel_dim": 2}
    config |= {"linear_key_head_dim": size, "linear_value_head_dim": size, "max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(hf_hub_download(GPT2, "tokenizer.json"), folder)
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).state_dict()
    tensors = {name: torch.zeros(tensor.shape) for name, tensor in shapes.items()}

    signs, ones, result = torch.eye(3 * size).chunk(3)
    tensors["model.embed_tokens.weight"] = rows.sign() @ signs + ones.sum(dim=0)
    tensors["lm_head.weight"] = rows @ result
    signs, ones = signs * (2 / 3) ** 0.5, ones * (2 / 3) ** 0.5  # which undoes the norm before the mixer
    low, high = -1, 0.441832  # silu turns these into opposites
    mixer = {
        "in_proj_qkv.weight": (signs * (high - low) / 2 + ones * (high + low) / 2).repeat(3, 1),
        # The query and the value are this token's row, and the key is the last one's.
        "conv1d.weight": torch.tensor([[[0.0, 1]], [[1, 0]], [[0, 1]]]).repeat_interleave(size, dim=0),
        "in_proj_b.weight": ones[:1] * torch.tensor(state["WRITE"]).logit(),
        "A_log": (-torch.tensor([state["KEEP"]]).log2()).log(),  # it is multiplied by softplus(0), or log(2)
        "in_proj_z.weight": ones,
        "norm.weight": torch.ones(size),
        "out_proj.weight": result.T.contiguous(),
    }
    tensors |= {f"model.layers.0.linear_attn.{name}": tensor for name, tensor in mixer.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder
