"""`tokenloom models`, on a cache that is laid out by hand."""

import re
import shutil

import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

from tokenloom.cli import program
from tokenloom_weights.checkpoint import open_checkpoint


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Makes a commit's folder in the cache, empty or as a copy of a model's."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def make(name, source=None, commit="a"):
        root = tmp_path / "cache" / f"models--owner--{name}" / "snapshots" / (commit * 40)
        root.mkdir(parents=True)
        return shutil.copytree(source, root, dirs_exist_ok=True) if source else root

    return make


def listed():
    done = CliRunner().invoke(program(), ["models"], catch_exceptions=False)
    rows = [re.split(r"\s{2,}", line.removeprefix("owner/")) for line in done.stdout.splitlines()[1:]]
    return {name: cells for name, *cells in rows}


def test_an_empty_cache_says_so(snapshot):
    assert "There are no models in" in CliRunner().invoke(program(), ["models"]).stderr


def test_each_model_has_its_verdict_whatever_is_wrong_with_the_others(snapshot, tiny):
    llama = tiny("llama").folder
    snapshot("good", llama)
    (snapshot("good", llama, commit="b") / "model.safetensors").unlink()  # an update that failed
    (snapshot("half", llama) / "model.safetensors").unlink()
    (snapshot("mamba", llama) / "config.json").write_text('{"model_type": "mamba"}')
    (snapshot("garbled", llama) / "config.json").write_text("[" * 100_000)
    (snapshot("cut", llama) / "model.safetensors").write_bytes(bytes(2_000_000))
    (snapshot("begun") / "config.json").symlink_to("nowhere")
    rows = listed()
    assert rows.pop("good")[1:] == ["safetensors", "yes"] and rows["cut"][0] == "2 MB"
    reasons = {
        "begun": "incomplete download",
        "cut": "model.safetensors is truncated or damaged",
        "garbled": "it can't be read",
        "half": "incomplete download, with no model.safetensors",
        "mamba": 'config.json sets model_type to "mamba"',
    }
    assert {name: cells[2][4 : 4 + len(reasons[name])] for name, cells in rows.items()} == reasons


def test_each_gguf_file_goes_by_a_name_that_opens_it(snapshot, twin):
    older, newer = snapshot("M-GGUF"), snapshot("M-GGUF", commit="b")
    twin.write(older / "m-Q8_0.gguf", "Q8_0")
    twin.write(newer / "m-F32.gguf", split_max_tensors=12)
    twin.write(newer / "m-F16.gguf", "F16", split_max_tensors=12)
    min(newer.glob("m-F16*")).unlink()
    twin.set({"tokenizer.ggml.pre": "unheard-of"}).write(newer / "m-BF16.gguf")
    (newer / "mmproj-F16.gguf").write_bytes(b"GGUF")
    rows = {name.removeprefix("M-GGUF:"): cells[1:] for name, cells in listed().items()}
    assert "incomplete" in rows.pop("F16")[1] and "unheard-of" in rows.pop("BF16")[1]
    assert rows == {"F32": ["GGUF", "yes"], "Q8_0": ["GGUF", "yes"]}
    assert all(open_checkpoint(name := f"owner/M-GGUF:{tag}").name == name for tag in rows)


def test_an_encoder_runs_as_an_embedding_model(snapshot, tiny):
    from transformers import BertConfig, BertModel

    root = snapshot("bert")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=323, **sizes)).save_pretrained(root)
    shutil.copy(tiny("llama").folder / "tokenizer.json", root)
    assert listed()["bert"][2] == "as --embedding-model"
