import json
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from gguf_models import twin_of
from mock_hub import Hub
from tiny_models import save_tiny
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.spec import CheckpointError


class Copy:
    """A tiny checkpoint that a test may alter."""

    def __init__(self, folder):
        self.folder = folder

    def set(self, file="config.json", **values):
        path = self.folder / file
        merged = {**(json.loads(path.read_text()) if path.exists() else {}), **values}
        path.write_text(json.dumps(merged))
        return self

    def tensors(self):
        return {name: tensor.clone() for name, tensor in load_file(self.folder / "model.safetensors").items()}

    def store(self, tensors):
        save_file(tensors, self.folder / "model.safetensors")
        return self

    def open(self):
        return open_checkpoint(self.folder)

    def refusal(self):
        with pytest.raises(CheckpointError) as caught:
            self.open()
        assert "\n" not in str(caught.value)
        return str(caught.value)


@pytest.fixture(scope="package")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def tiny(originals, tmp_path):
    def copy(name):
        if not (originals / name).exists():
            save_tiny(name, originals / name)
        return Copy(shutil.copytree(originals / name, tmp_path / name))

    return copy


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    hub = Hub(tiny("llama3").folder)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    # The client reads HF_ENDPOINT and its kin once, on import.
    url = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    # The library waits for seconds between its retries.
    monkeypatch.setattr(
        "huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": hub.waits.append})
    )
    yield hub
    hub.stop()


@pytest.fixture(params=["offline mode", "refused", "silent", "outage"])
def disconnect(request, hub, monkeypatch):
    monkeypatch.setattr("tokenloom_weights.hub.LISTING_TIMEOUT_S", 1.0)
    return {
        "offline mode": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
        "refused": hub.stop,
        "silent": hub.awake.clear,
        "outage": lambda: setattr(hub, "outage", 503),
    }[request.param]


@pytest.fixture(scope="package")
def twin(originals):
    """A tiny Llama for GGUF, one block of 32 wide. Its `set` gives a copy that a test may alter."""
    return twin_of(save_tiny("llama", originals / "twin", hidden_size=32, intermediate_size=64))
