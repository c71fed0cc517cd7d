import os
from importlib.util import find_spec

import pytest
import torch

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if find_spec("hypothesis"):  # the GPU gate runs without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random checkpoint, by its name in tiny_models."""
    from tiny_models import save_tiny

    folders = {}

    def folder(name, **overrides):
        key = repr((name, overrides))
        if key not in folders:
            folders[key] = save_tiny(name, tmp_path_factory.mktemp(name), **overrides)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M-Instruct behind a real `tokenloom serve`."""
    from serving import SMOL, serve

    with serve(SMOL) as running:
        yield running
