"""GGUF files that are damaged, or hold what the decoder would compute wrongly."""

import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_models import Twin, twin_of
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.spec import CheckpointError


def refusal(path):
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(path)
    assert str(caught.value).isprintable() and len(str(caught.value)) < 600
    return str(caught.value)


@pytest.fixture(scope="module")
def sound(twin, tmp_path_factory):
    """A file's bytes, and the places of its header's fields, less the items of its long lists."""
    path = twin.write(tmp_path_factory.mktemp("sound") / "model.gguf", {"attn_v": "F16", "": "Q4_0"})
    reader, places = gguf.GGUFReader(path), []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        places += np.cumsum([field.offset, *(part.nbytes for part in field.parts[:7])]).tolist()
    return path.read_bytes(), places


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"general.architecture": "mamba"}, 'general.architecture to "mamba"'),
        ({"general.architecture": "\x1b[2J" * 99}, r'"\u001b[2J'),
        ({"general.architecture": "clip"}, "vision projector"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.type": "imatrix"}, "importance matrix"),
        ({"tokenizer.ggml.model": "t5"}, 'tokenizer.ggml.model to "t5"'),
        ({"tokenizer.ggml.pre": "novel"}, 'tokenizer.ggml.pre to "novel"'),
        ({"tokenizer.ggml.tokens": ["a", "a"]}, "different tokens"),
        ({"tokenizer.ggml.token_type": [1]}, "a list of 323 numbers"),
        ({"tokenizer.ggml.merges": [1]}, "a list of texts"),
        ({".attention.head_count_kv": [2, 2]}, "attention.head_count_kv to [2, 2]"),
        ({".rope.freq_base": -1.0}, "rope.freq_base to -1.0"),
        ({".expert_count": 8}, "expert_count to 8"),
        ({".rope.dimension_count": 4}, "rope.dimension_count to 4"),
        ({".attention.value_length": 16}, "value_length to 16"),
        ({".final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({".attention.causal": False}, "attention.causal"),
        ({".rope.scaling.type": "longrope"}, "longrope"),
        ({".novel\nsetting": 1}, r'"novel\nsetting"'),
        ({".block_count": 2**31 - 1}, "2,147,483,647 layers"),
        ({".block_count": 1}, 'unexpected tensor, "blk.1.'),
        ({".block_count": 3}, "no tensor blk.2."),
        ({".feed_forward_length": 96}, "blk.0.ffn_gate.weight with shape [64, 32], not [96, 32]"),
        ({".context_length": None}, "has no context_length"),
        ({"general.sampling.top_p": 2.0}, "top_p"),
        ({".nextn_predict_layers": 1}, "nextn_predict_layers to 1"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(twin, tmp_path, values, message):
    assert message in refusal(twin.set(values).write(tmp_path / "model.gguf"))


def test_a_hybrid_with_settings_that_cannot_be_run_is_refused(tiny, tmp_path):
    twin = twin_of(tiny("qwen3_5").folder)
    for values, message in [
        ({".ssm.state_size": 256}, "ssm.state_size to 256"),
        ({".ssm.conv_kernel": 5}, "ssm.conv_kernel to 5"),
        ({".ssm.conv_kernel": 3}, "ssm_conv1d.weight with shape [320, 4], not [320, 3]"),
        ({".ssm.group_count": None}, "ssm.group_count"),
        ({".ssm.inner_size": 100}, "ssm.inner_size to 100"),
        ({".ssm.inner_size": 6 * 256}, "ssm.inner_size to 1536"),
        ({".rope.dimension_count": 66}, "rope.dimension_count to 66"),
        ({".attention.recurrent_layers": [True]}, "attention.recurrent_layers to [true]"),
        ({".attention.head_count": 2**31 - 2}, "attn_q.weight with shape"),
        ({".nextn_predict_layers": 4}, "nextn_predict_layers to 4"),
    ]:
        assert message in refusal(twin.set(values).write(tmp_path / "model.gguf"))


def test_a_file_with_only_a_vocabulary_is_refused(twin, tmp_path):
    assert "whole model" in refusal(Twin("llama", twin.metadata).write(tmp_path / "model.gguf"))


NORM = b"blk.0.attn_norm.weight"  # then come its number of dimensions, its length, its type and its start


@pytest.mark.parametrize(
    ("mark", "distance", "content", "message"),
    [
        (b"", 0, b"<htm", "not as a GGUF file does"),
        (b"", 0, b"version https://git-lfs", "git lfs pull"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 0, struct.pack("<I", 1), "version 1"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "counts 1,152,921,504,606,846,976 items"),
        (b"GGUF", 20, struct.pack("<Q", 2**40), "header needs"),
        (b"general.architecture", 0, struct.pack("<I", 99), "unknown kind 99"),
        (b"general.architecture", 0, struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9, "nests arrays"),
        (b"tokenizer.ggml.eos", -3, b"bos", 'bos_token_id" twice'),
        (b"blk.1.attn_norm", -11, b"0", 'attn_norm.weight" twice'),
        (NORM, 0, struct.pack("<I", 5), "5 dimensions"),
        (NORM, 4, struct.pack("<Q", 0), "can't hold"),
        (NORM, 12, struct.pack("<I", 12), "Q4_K can't hold"),
        (NORM, 12, struct.pack("<I", 8), "the vector blk.0.attn_norm.weight as Q8_0"),
        (NORM, 12, struct.pack("<I", 15), "type Q8_K"),
        (NORM, 12, struct.pack("<I", 139), "type 139"),
        (NORM, 16, struct.pack("<Q", 0), "overlaps"),
        (NORM, 16, struct.pack("<Q", 2**50), "its tensors need"),
    ],
)
def test_a_fault_in_the_header_is_named(sound, tmp_path, mark, distance, content, message):
    data = bytearray(sound[0])
    place = data.index(mark) + len(mark) + distance
    data[place : place + len(content)] = content
    (tmp_path / "model.gguf").write_bytes(data)
    assert message in refusal(tmp_path / "model.gguf")


@pytest.mark.parametrize("length", [0, 3, 100, 5000, -1])
def test_a_truncated_file_says_so(sound, tmp_path, length):
    (tmp_path / "model.gguf").write_bytes(sound[0][:length])
    assert "truncated or damaged" in refusal(tmp_path / "model.gguf")


@pytest.mark.parametrize(("mark", "distance"), [(b"GGUF", 20), (b"ggml.tokens", 8), (b"ggml.token_type", 8)])
def test_a_count_that_a_large_file_could_hold_allocates_nothing(sound, tmp_path, mark, distance):
    data, path = bytearray(sound[0]), tmp_path / "model.gguf"
    struct.pack_into("<Q", data, data.index(mark) + len(mark) + distance, 2**28)
    path.write_bytes(data)
    os.truncate(path, 2**31)
    tracemalloc.start()
    try:
        assert "truncated or damaged" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_file_that_shrinks_after_opening_is_reported(twin, tmp_path):
    checkpoint = open_checkpoint(twin.write(tmp_path / "model.gguf"))
    os.truncate(tmp_path / "model.gguf", 1000)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        checkpoint.read("embed.weight")


NUMBERS = st.integers(0, 45) | st.sampled_from([255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 0x7FC00000])
CONTENTS = st.binary(min_size=1, max_size=8) | NUMBERS.map(lambda number: struct.pack("<I", number))


@settings(max_examples=500)
@given(st.data())
def test_any_damage_gives_a_model_or_one_message(sound, originals, drawn):
    data, fields = bytearray(sound[0]), sound[1]
    places = st.sampled_from(fields) | st.integers(0, max(fields))
    for place, content, shifts in drawn.draw(
        st.lists(st.tuples(places, CONTENTS, st.sampled_from([0, 0, 0, 1, -1])), min_size=1, max_size=2)
    ):
        data[place : place + len(content) + shifts] = content
    path = originals / "damaged.gguf"
    path.write_bytes(data)
    try:
        checkpoint = open_checkpoint(path)
    except CheckpointError as error:
        assert str(error).isprintable() and len(str(error)) < 600
    else:
        assert tokenizers.Tokenizer.from_str(checkpoint.tokenizer_json).get_vocab_size() > 0
        for name, shape in checkpoint.spec.tensor_shapes().items():
            assert checkpoint.read(name).shape == shape
