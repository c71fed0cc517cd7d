"""The staging buffer is written over step after step, and nothing of an earlier step may show through."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.model.staging import Staging, sampling_arrays
from tokenloom.plan import RowSampling, known_row
from tokenloom_kernels.operands import StepShape

KINDS = [RowSampling(), RowSampling(temperature=1), RowSampling(mask=b"mask"), known_row(7, None)]
KINDS += [RowSampling(top_k=5), RowSampling(top_p=0.5), RowSampling(min_p=0.5)]


@given(st.lists(st.lists(st.sampled_from(KINDS), max_size=2), max_size=8))
def test_each_step_gets_its_own_sampling_settings_whatever_came_before(steps):
    staging = Staging(StepShape(4, 4, 4, 4), 16, torch.device("cpu"))
    for step, kinds in enumerate(kinds for kinds in steps for _ in range(2)):
        rows = [kind._replace(noise_key=bytes([step, row] * 4)) for row, kind in enumerate(kinds)]
        batch = staging.write_sampling(rows)
        for name, expected in sampling_arrays(rows).items():
            assert getattr(batch, name).tolist() == expected.tolist()
