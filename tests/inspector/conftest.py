from contextlib import ExitStack, closing

import pytest

from browsing import Tab, chromium
from serving import GPT2, serve, serve_here
from tokenloom.options import Options
from tokenloom.service.service import Service


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    size, login = {"width": 380, "height": 800}, {"username": "", "password": "ann"}
    with closing(browser.new_context(viewport=size, http_credentials=login)) as context:
        yield (tab := Tab(context))
        tab.check()


@pytest.fixture(scope="module")
def gpt2():
    keys = "--api-key", "ann", "--api-key", "bob"
    with serve(GPT2, "--device", "cpu", *keys, "--kv-cache-tokens", 1024) as running:
        running.http.headers["x-api-key"] = "ann"
        yield running


@pytest.fixture
def serve_model():
    """Starts a server in this process, which lasts until the test's end."""

    def start(model, **options):
        service = stack.enter_context(closing(Service(model, Options(device="cpu", **options))))
        running = stack.enter_context(serve_here(service))
        running.service = service
        return running

    with ExitStack() as stack:
        yield start
