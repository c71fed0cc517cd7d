"""What is particular to an engine whose model has experts."""

import logging
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from driving import new_engine, picks_of, random_tokens, request
from tiny_models import save_tiny
from tokenloom import LLM, SamplingParams
from tokenloom.model.quantisation import bytes_read, choose_formats
from tokenloom_weights.synthetic import RandomWeights, spec_of


def requests():
    return [request(random_tokens(length, seed=length), 20, seed=length) for length in (40, 3, 70)]


def changed(folder, change):
    """A tiny Qwen3 with nine experts, of which a token chooses three."""
    file = save_tiny("qwen3-moe", folder) / "model.safetensors"
    save_file({name: change(name, tensor.clone()) for name, tensor in load_file(file).items()}, file)
    return folder


def test_a_router_that_always_ties_wakes_only_the_first_experts_in_any_batch(tmp_path):
    def tied(name, tensor):
        return tensor * 0 if name.endswith("mlp.gate.weight") else tensor

    def spoilt(name, tensor):
        is_idle = ".experts." in name and int(name.split(".")[5]) >= 3
        return tensor * math.nan if is_idle else tied(name, tensor)

    engine = new_engine(changed(tmp_path / "tied", tied), speculate="off", prefix_cache=False)
    alone = [picks_of(engine, asked)[0] for asked in requests()]
    assert (
        picks_of(new_engine(changed(tmp_path / "spoilt", spoilt), max_step_tokens=17), *requests()) == alone
    )


def test_a_draft_with_experts_and_a_table_for_each_layer_changes_no_token(tiny):
    target, draft = tiny("gpt-oss-mxfp4"), tiny("gemma4-small")
    guessing = new_engine(target, draft=draft, speculate=3)
    assert picks_of(guessing, *requests()) == picks_of(new_engine(target, speculate="off"), *requests())


@pytest.mark.parametrize(("model", "billions"), [("gpt-oss-20b", 3.61), ("qwen3-30b-a3b", 3.04)])
def test_a_token_reads_the_active_weights_alone_and_many_tokens_read_all(model, billions):
    """Their makers give 3.61 billion, and 3.35 with a table of 0.31 that is only looked up."""
    spec = spec_of(model)
    table = spec.vocab_size * spec.hidden_size
    assert spec.weights_read(1) == pytest.approx(billions * 1e9, rel=0.005)
    assert spec.weights_read(999) == pytest.approx(spec.weight_count() - table, rel=0.001)


def test_the_bytes_read_follow_each_matrixs_format():
    weights = RandomWeights(spec_of("gpt-oss-20b"), torch.device("cpu"))
    experts = 24 * 4 * 3 * 2880 * 2880 * 4.25 / 8
    others = 2 * 2880 * (24 * (5120 + 4096 + 32) + 201088)
    assert bytes_read(weights.spec, choose_formats(weights), torch.bfloat16) == pytest.approx(
        experts + others
    )


def test_a_multimodal_checkpoint_says_once_that_only_its_text_model_is_loaded(tiny, caplog):
    for name, times in (("gemma4-dense", 0), ("gemma4-small", 1)):
        with caplog.at_level(logging.WARNING), LLM(tiny(name), device="cpu") as llm:
            llm.generate("Hello", SamplingParams(max_tokens=2))
        assert caplog.text.count("Only its text model is loaded") == times
