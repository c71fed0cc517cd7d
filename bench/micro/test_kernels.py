"""pytest bench/micro: each kernel at SmolLM2-360M's widths, on the GPU if there is one.

Each is timed as one call from Python. One matrix fits a CPU's cache, so a whole model's step is slower.
"""

import pytest
import torch

from sampling_settings import settings
from tokenloom.devices.choice import choose_device, open_kernels
from tokenloom.options import Options
from tokenloom_kernels.examples import filled_pool, paged_batch
from tokenloom_kernels.formats import FORMATS
from tokenloom_kernels.operands import KVShape, Norm, SampleBatch

DEVICE, HIDDEN, MLP, VOCABULARY, KV = choose_device(Options()), 960, 2560, 49152, KVShape(5, 64)
every_size = pytest.mark.parametrize("rows", [1, 16, 96])


@pytest.fixture(scope="module")
def ops():
    return open_kernels(Options(), DEVICE, torch.bfloat16)


@pytest.fixture
def timed(benchmark):
    def run(operation, *arguments):
        assert benchmark(lambda: operation(*arguments)[0].cpu()).isfinite().all()

    return run


def noise(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.float32 if DEVICE.type == "cpu" else torch.bfloat16)


@every_size
@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_linear(ops, timed, rows, format):
    timed(ops.linear, noise(rows, HIDDEN), ops.pack(noise(2 * MLP, HIDDEN), None, format))


@every_size
def test_embed(ops, timed, rows):
    timed(ops.embed, ops.pack(noise(1024, HIDDEN)), torch.arange(rows, dtype=torch.int32, device=DEVICE))


@every_size
def test_add_norm(ops, timed, rows):
    timed(
        ops.add_norm,
        noise(rows, HIDDEN).float(),
        noise(rows, HIDDEN),
        Norm(noise(HIDDEN).float(), None, 1e-5, False),
    )


@every_size
def test_activate(ops, timed, rows):
    timed(ops.activate, noise(rows, 2 * MLP), "silu", True)


@every_size
def test_rotate_and_store(ops, timed, rows):
    batch = paged_batch([(rows, 128)], 4, device=DEVICE)
    timed(
        ops.rotate_and_store,
        noise(rows, 1600),
        ops.new_pool([KV], 4).layers[0],
        batch,
        noise(128, 64).float(),
        None,
    )


@every_size
@pytest.mark.parametrize("length", [128, 2048])
def test_attention(ops, timed, rows, length):
    batch = paged_batch([(rows, length)], 64, device=DEVICE)
    timed(
        ops.attention,
        noise(rows, HIDDEN),
        filled_pool(ops, [KV], batch, 64).layers[0],
        batch,
        0.125,
        True,
        None,
    )


@pytest.mark.parametrize(("temperature", "top_p"), [(0, 1), (1, 0.9)])
def test_sample(ops, timed, temperature, top_p):
    batch = settings(1, temperature, 0, top_p, 0)
    batch = SampleBatch(*(getattr(batch, name).to(DEVICE) for name in batch.__slots__))
    timed(ops.sample, 4 * noise(1, VOCABULARY), batch)


def test_score(ops, timed):
    timed(ops.score, noise(1, VOCABULARY), torch.zeros(1, dtype=torch.int32, device=DEVICE), 5)
