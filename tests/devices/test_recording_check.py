"""The check of recorded steps notices a recording that is right only for some of the steps that fit it."""

from dataclasses import replace

import pytest
import torch

from tokenloom.devices.checks import check_recordings
from tokenloom.model.loading import load_decoder
from tokenloom.model.quantisation import choose_formats
from tokenloom.model.runner import Runner
from tokenloom_kernels.cuda.graphs import bucket_shapes
from tokenloom_kernels.operands import StepShape
from tokenloom_kernels.reference import ReferenceKernels
from tokenloom_weights.synthetic import RandomWeights, spec_of

LARGEST = StepShape(tokens=96, sequences=48, outputs=48, queries=96)

# All of these leave one short sequence at the start of block 0 as it should be.
FAULTS = {
    "always block 0": lambda batch: replace(batch, block_ids=torch.zeros_like(batch.block_ids)),
    "always the first table": lambda batch: replace(batch, table_starts=0 * batch.table_starts),
    "no earlier tokens": lambda batch: replace(batch, lengths=batch.query_starts.diff()),
    "positions from 0": lambda batch: replace(batch, positions=batch.positions - batch.positions[0]),
    "at most 40 sequences": lambda batch: replace(batch, lengths=batch.lengths[:40]),
    "at most 90 tokens": lambda batch: replace(
        batch, slots=batch.slots.masked_fill(torch.arange(len(batch.slots)) >= 90, -1)
    ),
}


class Recording(ReferenceKernels):
    """Its recordings see each batch through `fault`. Its logits lie near -100, as GPT-2's do."""

    def __init__(self, fault):
        super().__init__(torch.device("cpu"), torch.bfloat16)
        self.fault = fault

    def logits(self, x, head):
        return super().logits(x, head) - 100

    def recorded_shapes(self, largest):
        return bucket_shapes(largest)

    def record(self, step, batch):
        return lambda: step(self.fault(batch))


def failure(fault, blocks=200, context=512):
    kernels = Recording(fault)
    weights = RandomWeights(spec_of("tiny-llama"), kernels.device)
    decoder = load_decoder(weights, kernels, context, choose_formats(weights))
    return check_recordings(Runner(decoder, blocks, LARGEST, context)).failure


@pytest.mark.parametrize(("blocks", "context"), [(200, 512), (3, 96), (1, 32), (200, 5)])
def test_true_recordings_pass_however_small_the_pool_or_the_context(blocks, context):
    assert failure(lambda batch: batch, blocks, context) is None


@pytest.mark.parametrize("name", FAULTS)
def test_a_recording_that_ignores_part_of_its_step_fails(name):
    assert "where rounding explains" in failure(FAULTS[name])


def hybrid_failure(fault, int8=False):
    """Its model has states, a window and full attention."""
    kernels, spec = Recording(fault), spec_of("tiny-qwen3.5")
    recurrent, *_, full = spec.layers
    spec = replace(spec, layers=(recurrent, replace(full, mixer=replace(full.mixer, window=40)), full))
    weights, kv = RandomWeights(spec, kernels.device), full.mixer.memory._replace(int8=int8)
    memories = [recurrent.mixer.memory, kv._replace(window=40), kv]
    decoder = load_decoder(weights, kernels, 128, choose_formats(weights))
    return check_recordings(Runner(decoder, 60, StepShape(8, 4, 4, 8), 128, memories)).failure


@pytest.mark.parametrize("int8", [False, True])
def test_true_recordings_pass_with_states_and_windows(int8):
    assert hybrid_failure(lambda batch: batch, int8) is None


@pytest.mark.parametrize(
    "fault",
    [
        lambda batch: replace(batch, state_sources=torch.full_like(batch.state_sources, -1)),
        lambda batch: replace(batch, state_targets=torch.full_like(batch.state_targets, -1)),
        lambda batch: replace(
            batch, windows=tuple((slots, 0 * starts + starts[0]) for slots, starts in batch.windows)
        ),
    ],
    ids=["reads no state", "stores no state", "always the first window"],
)
def test_a_recording_that_ignores_a_state_or_a_window_fails(fault):
    assert "where rounding explains" in hybrid_failure(fault)


def test_logits_that_are_no_numbers_fail_though_the_recording_agrees(monkeypatch):
    right = Recording.logits
    monkeypatch.setattr(Recording, "logits", lambda *given: right(*given) * torch.nan)
    assert "aren't finite" in failure(lambda batch: batch)
