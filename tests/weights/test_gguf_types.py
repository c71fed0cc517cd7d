"""Every type of tensor, against the `gguf` package's own dequantising."""

import gguf
import numpy as np
import pytest
import torch

from gguf_models import random_rows, tiny_gguf
from tokenloom_kernels.block_formats import COMMON_BLOCK_FORMATS
from tokenloom_kernels.blocks import Blocks
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.gguf_files.header import BLOCK_TYPES

KINDS = [
    kind for kind in gguf.GGMLQuantizationType if hasattr(gguf.quants, kind.name) and kind.name != "BF16"
]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_type_that_the_package_knows_loads_without_loss(kind, monkeypatch):
    monkeypatch.setattr("tokenloom_weights.gguf_files.rare_types.SLAB_BYTES", 20_000)
    rows = random_rows(kind, 257, 768, limit=1e37)
    blocks = BLOCK_TYPES[kind.name].blocks(rows)
    layout = {name: (values.dtype, values.shape[2]) for name, values in blocks.fields.items()}
    assert layout == blocks.format.fields
    assert np.array_equal(blocks.weights().numpy(), gguf.dequantize(rows, kind))


@pytest.mark.parametrize("format", COMMON_BLOCK_FORMATS, ids=lambda format: format.name)
def test_a_common_type_stays_within_5_percent_of_its_size(format):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.name]]
    assert BLOCK_TYPES[format.name].format is format
    assert format.bits <= 1.05 * 8 * size / block


def test_a_fused_matrix_has_one_part_for_each_run_of_a_format(tmp_path, caplog):
    types = {"attn_v": "F16", "ffn_gate": "IQ2_XS", "ffn_up": "IQ1_M", "ffn_down": "F16", "": "Q4_K"}
    path = tiny_gguf(tmp_path, types)
    checkpoint = open_checkpoint(path)
    stored = {
        t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in gguf.GGUFReader(path).tensors
    }

    def unpaired(rows):
        return torch.cat([torch.cat([head[0::2], head[1::2]]) for head in rows.split(64)])

    q, k, v, gate, up = (
        stored[f"blk.1.{n}.weight"] for n in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
    )
    for matrix, layout, expected in [
        ("layers.1.qkv", [("Q4_K", 384), ("float", 128)], [unpaired(q), unpaired(k), v]),
        ("layers.1.up", [("IQ2_S", 1024)], [gate, up]),
    ]:
        parts = checkpoint.rounded_parts(matrix)
        assert [(part.format.name, part.outputs) for part in parts] == layout
        read = [part.read() for part in parts]
        floats = [each.weights() if isinstance(each, Blocks) else each for each in read]
        assert torch.cat(floats).equal(torch.cat(expected))
        assert checkpoint.read(f"{matrix}.weight").equal(torch.cat(expected))
    assert checkpoint.rounded_parts("layers.1.down") == ()
    assert checkpoint.block_types == ("Q4_K", "IQ2_XS", "IQ1_M")
    (message,) = caplog.messages
    assert "IQ2_XS from 0.1 to 0.1 MB (+97%), IQ1_M from 0.1 to 0.1 MB (+161%)" in message


@pytest.mark.parametrize(
    ("types", "dtype"),
    [
        ("Q8_0", torch.float16),
        ({"attn_v": "F16", "": "Q4_0"}, torch.float16),
        ("BF16", torch.bfloat16),
        ({"attn_v": "F16", "": "BF16"}, torch.float32),
        ("F32", torch.float32),
    ],
)
def test_the_dtype_holds_every_matrix_that_is_in_floats(twin, tmp_path, caplog, types, dtype):
    assert open_checkpoint(twin.write(tmp_path / "model.gguf", types)).dtype == dtype
    assert not caplog.messages
