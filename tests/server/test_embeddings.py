"""Embeddings through the openai SDK, against transformers."""

import json
import shutil
from pathlib import Path

import openai
import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

from serving import serve, tokenloom
from tokenloom.agent.client import Client
from tokenloom.agent.meaning import Meaning
from tokenloom.agent.workspace import Workspace
from tokenloom.cli.remote import connect
from tokenloom.options import Options
from tokenloom.service.embedder import Embedder

pytestmark = pytest.mark.slow

MINILM, ROUTE = "sentence-transformers/all-MiniLM-L6-v2", "/v1/embeddings"
TEXTS = ["The cat sat.", " ", "Ünïcode 🦊 東京", "a long walk by the sea " * 85, "word " * 31, "Short"]


@pytest.fixture(scope="module")
def running(tiny):
    with serve(tiny("llama"), "--embedding-model", MINILM) as server:
        yield server


@pytest.fixture(scope="module")
@torch.no_grad()
def states():
    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]


def test_vectors_match_transformers_in_either_format_and_any_batch(running, states):
    client = openai.OpenAI(base_url=f"{running.url}/v1", api_key="unused")
    reply = client.embeddings.create(model="any", input=TEXTS)
    assert reply.usage.prompt_tokens == sum(map(len, states))
    for text, item, state in zip(TEXTS, reply.data, states, strict=True):
        assert torch.tensor(item.embedding) @ (state.mean(0) / state.mean(0).norm()) == pytest.approx(
            1, abs=1e-5
        )
        alone = client.embeddings.create(model="any", input=text, encoding_format="float")
        assert alone.data[0].embedding == item.embedding


def test_the_models_own_pooling_is_used(running, states, tmp_path):
    shutil.copytree(Path(hf_hub_download(MINILM, "modules.json")).parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "models.Pooling", "path": "1_Pooling"}]))
    (tmp_path / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    embedder = Embedder(tmp_path, Options())
    assert embedder.embed([embedder.tokens(TEXTS[0], "")])[0] == pytest.approx(states[0][0].numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": ["fine", "word " * 511]}, "input[1]"),
        ({"input": "x" * 10**6}, "input"),
        ({"input": [""]}, "input[0]"),
        ({"input": []}, "input"),
        ({"input": [99999]}, "input"),
        ({"input": "a", "dimensions": 8}, "dimensions"),
    ],
)
def test_bad_input_is_refused_by_name(running, body, field):
    assert running.refusal(ROUTE, **body)["param"] == field


def test_a_missing_or_wrong_embedding_model_is_explained(family, tiny):
    assert "--embedding-model" in family("hermes").refusal(ROUTE, input="a")["message"]
    assert (
        "Choose a BERT"
        in tokenloom("serve", tiny("llama"), "--embedding-model", tiny("gpt2"), "--port", 0).stderr
    )


def test_the_agent_finds_a_passage_that_shares_no_word_with_the_question(running, tmp_path):
    (tmp_path / "notes").write_text(
        "Invoices are due monthly.\n\nOur puppy eats kibble\ntwice daily.\n\n" + "東" * 900
    )
    client = Client(connect(running.url, None), None, None, {})
    assert Meaning(Workspace(tmp_path), client.embed).find("When to feed the dog?").startswith("notes:3-4:")
