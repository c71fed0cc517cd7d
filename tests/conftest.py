import os
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec

import pytest
import torch

# The tests run in a process for each core, where threads that spin as they wait only slow the others down.
# Tests of what threads do ask for them.
torch.set_num_threads(1)
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENLOOM_THREADS": "1"}

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if find_spec("hypothesis"):  # the GPU gate runs without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files that are slow throughout go first, so that no process is left alone with one at the end."""
    items.sort(key=lambda item: item.parent.get_closest_marker("slow") is None)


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
def family(tmp_path_factory):
    """The server of a scripted model, by its name in scripted.TEMPLATES. Set its `script.text`."""
    from scripted import Script, save_family
    from serving import serve_here
    from tokenloom.options import Options
    from tokenloom.service.service import Service

    @cache
    def start(name):
        service = Service(save_family(name, tmp_path_factory.mktemp(name)), Options(device="cpu"))
        stack.callback(service.close)
        running = stack.enter_context(serve_here(service))
        running.service, running.script = service, Script(service)
        return running

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def server():
    """SmolLM2-135M-Instruct behind a real `tokenloom serve`."""
    from serving import SMOL, serve

    with serve(SMOL) as running:
        yield running
