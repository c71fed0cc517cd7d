"""The forms that stored weights come in, and the ways they go wrong."""

import os

import psutil
import pytest
import torch

from tokenloom_weights.spec import CheckpointError

EMBED, HEAD, KEYS = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.self_attn.k_proj.weight"


def contents(checkpoint):
    return {name: checkpoint.read(name).tolist() for name in checkpoint.spec.tensor_shapes()}


def test_gpt2_loads_without_its_prefix_and_with_its_mask_buffers(tiny):
    copy = tiny("gpt2")
    expected = contents(copy.open())
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in copy.tensors().items()}
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).bool(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    assert contents(copy.store(tensors | masks).open()) == expected


def test_old_rotary_buffers_are_passed_over(tiny):
    copy = tiny("llama")
    expected = contents(copy.open())
    copy.store(copy.tensors() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    assert contents(copy.open()) == expected


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_matrix_may_be_stored_as_the_head_or_twice(tiny, keep_embedding):
    copy = tiny("llama")
    expected, tensors = contents(copy.open()), copy.tensors()
    tensors[HEAD] = tensors[EMBED].clone() if keep_embedding else tensors.pop(EMBED)
    assert contents(copy.store(tensors).open()) == expected


def test_a_stored_head_that_differs_is_used_though_the_config_says_tied(tiny):
    copy = tiny("llama")
    tensors = copy.tensors()
    tensors[HEAD] = tensors[EMBED].clone()
    tensors[HEAD][-1, -1] += 1
    checkpoint = copy.store(tensors).open()
    assert not checkpoint.spec.tied_head
    assert checkpoint.read("head.weight").equal(tensors[HEAD])
    assert checkpoint.read("embed.weight").equal(tensors[EMBED])


def test_the_dtype_is_that_of_the_matrices_whatever_the_config_claims(tiny):
    copy = tiny("llama").set(dtype="bfloat16")
    copy.store({name: t.half() if t.ndim == 2 else t for name, t in copy.tensors().items()})
    assert copy.open().dtype == torch.float16


def test_stray_weight_files_are_left_alone(tiny):
    copy = tiny("llama3")
    expected = contents(copy.open())
    for stray in ("consolidated.safetensors", "pytorch_model.bin", "model.gguf"):
        (copy.folder / stray).write_text("not weights")
    assert contents(copy.open()) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({KEYS: None}, f"no tensor {KEYS}"),
        ({HEAD: None}, f"no tensor {HEAD}"),
        (
            {"model.layers.0.mlp.up_proj.bias": torch.ones(176)},
            "unexpected tensor, model.layers.0.mlp.up_proj.b",
        ),
        ({KEYS: torch.ones(128, 64)}, f"{KEYS} with shape [128, 64], not [64, 128]"),
        ({KEYS: torch.ones(64, 128, dtype=torch.int8)}, f"{KEYS} as I8"),
        ({KEYS: torch.ones(64, 128).to(torch.float8_e4m3fn)}, "unquantised"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tiny, change, message):
    copy = tiny("mistral")
    copy.store({name: tensor for name, tensor in (copy.tensors() | change).items() if tensor is not None})
    assert message in copy.refusal()


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(tiny, length):
    copy = tiny("llama3")
    shard = max(copy.folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:length])
    assert f"{shard.name} of llama3 is truncated" in copy.refusal()


def test_a_missing_shard_is_named(tiny):
    copy = tiny("llama3")
    shard = max(copy.folder.glob("*.safetensors"))
    shard.unlink()
    assert f"has no {shard.name}" in copy.refusal()


def test_a_tensor_in_two_shards_is_refused(tiny):
    copy = tiny("llama3")
    first, *_, last = sorted(copy.folder.glob("*.safetensors"))
    last.write_bytes(first.read_bytes())
    assert f"is also in {first.name}" in copy.refusal()


def test_an_index_cannot_point_outside_its_folder(tiny):
    tiny("llama")
    copy = tiny("llama3").set(
        "model.safetensors.index.json", weight_map={EMBED: "../llama/model.safetensors"}
    )
    assert "has no ../llama/model.safetensors" in copy.refusal()


def test_a_clone_without_git_lfs_is_told_to_pull(tiny):
    copy = tiny("llama")
    (copy.folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in copy.refusal()


def test_a_shard_cut_short_after_opening_is_reported(tiny):
    copy = tiny("llama")
    checkpoint = copy.open()
    os.truncate(copy.folder / "model.safetensors", 1000)
    with pytest.raises(CheckpointError, match="changed while"):
        checkpoint.read("embed.weight")


def test_the_fingerprint_follows_the_weights_and_the_spec(tiny):
    copy = tiny("llama")
    first = copy.open().fingerprint
    assert copy.set(initializer_range=0.5).open().fingerprint == first
    second = copy.set(rms_norm_eps=1e-3).open().fingerprint
    third = copy.store({name: -tensor for name, tensor in copy.tensors().items()}).open().fingerprint
    assert len({first, second, third}) == 3


def test_a_tensor_that_is_dropped_leaves_nothing_resident(tiny):
    rows = 1 << 17  # 64 MB
    copy = tiny("llama").set(vocab_size=rows)
    checkpoint = copy.store(copy.tensors() | {EMBED: torch.ones(rows, 128)}).open()
    embed = checkpoint.read("embed.weight")
    assert embed.min() == 1
    held = psutil.Process().memory_info().rss
    del embed
    assert held - psutil.Process().memory_info().rss > 60e6
