"""Finding a model on disk, and the small files beside its weights."""

import codecs
from pathlib import Path

import pytest

from tiny_models import CHATML, VOCAB_SIZE
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.spec import CheckpointError

TOKENIZER_CONFIG, GENERATION = "tokenizer_config.json", "generation_config.json"


def test_a_folder_is_named_after_itself_however_it_is_spelled(tiny, monkeypatch):
    folder = tiny("llama").folder
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    for spelling in ("~/llama", ".", "../llama/", folder):
        checkpoint = open_checkpoint(spelling)
        assert (checkpoint.name, checkpoint.fingerprint) == ("llama", open_checkpoint(folder).fingerprint)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("./absent", "no folder './absent'"),
        ("~/absent/model", "no folder"),
        (Path("absent"), "no folder"),
        ("", "no folder"),
        ("llama3.2:1b", "Ollama.*blob.*GGUF:Q4_K_M"),
        ("models/llama.Q4_K_M.gguf", "no file 'models/llama.Q4_K_M.gguf'"),
        (__file__, "is a file"),
    ],
)
def test_what_is_neither_a_folder_nor_a_hub_id_is_explained(model, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(model)


@pytest.mark.parametrize(
    ("file", "renamed", "message"),
    [
        ("config.json", "other.json", "no config.json"),
        ("config.json", "adapter_config.json", "adapter"),
        ("tokenizer.json", "tokenizer.model", "no tokenizer.json"),
        ("model.safetensors", "pytorch_model.bin", "only pickled weights"),
        ("model.safetensors", "model.Q8_0.gguf", "GGUF"),
        ("model.safetensors", "model-00001-of-00002.safetensors", "model.safetensors.index.json"),
        ("model.safetensors", "model.onnx", "no model.safetensors"),
    ],
)
def test_a_folder_without_a_needed_file_says_which(tiny, file, renamed, message):
    copy = tiny("llama")
    (copy.folder / file).rename(copy.folder / renamed)
    assert message in copy.refusal()


@pytest.mark.parametrize("content", [b'{"cut": ', b"[]", b"\xff\xff\xff"])
@pytest.mark.parametrize(
    "file", ["config.json", GENERATION, TOKENIZER_CONFIG, "tokenizer.json", "model.safetensors.index.json"]
)
def test_broken_json_is_named(tiny, file, content):
    copy = tiny("llama3")
    (copy.folder / file).write_bytes(content)
    assert f"{file} of llama3 is truncated or damaged" in copy.refusal()


def test_files_saved_with_a_byte_order_mark_load(tiny):
    copy = tiny("llama3")
    expected = copy.open()
    for path in [*copy.folder.glob("*.json"), copy.folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert copy.open() == expected


@pytest.mark.parametrize(
    ("stored", "templates"),
    [
        (None, {}),
        ("A", {"default": "A"}),
        (
            [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}],
            {"default": "A", "tool_use": "B"},
        ),
    ],
)
def test_the_tokenizer_config_holds_no_template_one_or_a_named_list(tiny, stored, templates):
    assert tiny("gpt2").set(TOKENIZER_CONFIG, chat_template=stored).open().chat_templates == templates


def test_template_files_win_over_the_tokenizer_config(tiny):
    copy = tiny("llama").set(TOKENIZER_CONFIG, chat_template="stale")
    (copy.folder / "additional_chat_templates").mkdir()
    (copy.folder / "additional_chat_templates/tool_use.jinja").write_text("B")
    assert copy.open().chat_templates == {"default": CHATML, "tool_use": "B"}


def test_special_tokens_are_strings_or_objects_in_either_file(tiny):
    copy = tiny("llama").set(TOKENIZER_CONFIG, bos_token={"content": "<s>"}, eos_token="</s>", pad_token=None)
    copy.set("special_tokens_map.json", eos_token="stale", unk_token={"content": "<unk>"})
    assert copy.open().special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def test_end_tokens_come_from_both_configs_and_lie_in_the_vocabulary(tiny):
    copy = tiny("llama").set(eos_token_id=0).set(GENERATION, eos_token_id=[2, 7, VOCAB_SIZE, -1])
    assert copy.open().end_tokens == {0, 2, 7}
    (copy.folder / GENERATION).unlink()
    assert copy.open().end_tokens == {0}


@pytest.mark.parametrize(
    ("stored", "defaults"),
    [
        ({"top_p": None, "max_length": 20}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"min_p": 0, "top_p": 0.9, "top_k": -1}, {"min_p": 0, "top_p": 0.9, "top_k": 0}),
        (
            {"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1},
            {"temperature": 0, "repetition_penalty": 1.1},
        ),
    ],
)
def test_sampling_defaults_are_only_what_the_generation_config_sets(tiny, stored, defaults):
    assert tiny("llama").set(GENERATION, **stored).open().sampling_defaults == defaults


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        (GENERATION, "temperature", "warm"),
        (GENERATION, "top_p", 1.5),
        (GENERATION, "repetition_penalty", 0),
        (GENERATION, "eos_token_id", "</s>"),
        (TOKENIZER_CONFIG, "eos_token", 2),
        (TOKENIZER_CONFIG, "chat_template", [{"name": "default"}]),
    ],
)
def test_a_senseless_value_is_named_with_its_file(tiny, file, key, value):
    assert f"{file} of gpt2 sets {key}" in tiny("gpt2").set(file, **{key: value}).refusal()
