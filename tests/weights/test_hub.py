"""Downloading, against a small Hub on loopback and an empty cache."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.spec import CheckpointError

REPO = "owner/model"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.awake.wait()
        path = self.path.split("?")[0]
        if hub.outage:
            self.reply(hub.outage)
        elif path == f"/api/models/{REPO}":
            siblings = [{"rfilename": file} for file in hub.files]
            self.reply(200, json.dumps({"id": REPO, "sha": hub.commit, "siblings": siblings}).encode())
        elif not path.startswith(f"/{REPO}/resolve/"):
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif hub.gated:
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            file = path.split("/", 5)[5]
            if self.command == "GET":
                hub.downloads.append(file)
            etag = hashlib.sha256(hub.files[file]).hexdigest()
            self.reply(200, hub.files[file], {"X-Repo-Commit": hub.commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commit, self.gated, self.outage, self.downloads = "a" * 40, False, None, []
        self.awake = threading.Event()
        self.awake.set()

    def stop(self):
        self.awake.set()
        self.shutdown()
        self.server_close()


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


def test_only_the_needed_files_are_downloaded_and_only_once(hub, capfd):
    needed = sorted(hub.files)
    strays = ["consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "original/params.json"]
    hub.files |= dict.fromkeys(strays, b"stray")
    first = open_checkpoint(REPO)
    assert first.name == REPO and first.read("head.weight").shape == (323, 128)
    capfd.readouterr()
    assert open_checkpoint(REPO) == first
    assert sorted(hub.downloads) == needed
    assert capfd.readouterr() == ("", "")


def test_an_unsupported_model_is_refused_after_downloading_only_its_config(hub):
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    with pytest.raises(CheckpointError, match="mamba"):
        open_checkpoint(REPO)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("lacking", ["tokenizer.json", ".safetensors"])
def test_no_weights_are_downloaded_for_a_repository_that_lacks_a_file(hub, lacking):
    del hub.files[max(file for file in hub.files if file.endswith(lacking))]
    with pytest.raises(CheckpointError, match=f"has no .*{lacking}"):
        open_checkpoint(REPO)
    assert not any(file.endswith(".safetensors") for file in hub.downloads)


def test_a_gguf_repository_is_told_by_its_files(hub):
    hub.files = {"model.Q4_K_M.gguf": b"GGUF"}
    with pytest.raises(CheckpointError, match=r"GGUF.*safetensors"):
        open_checkpoint(REPO)


def test_an_unknown_model_is_reported(hub):
    with pytest.raises(CheckpointError, match=r"owner/modle isn't a folder.*no such model"):
        open_checkpoint("owner/modle")


def test_a_gated_model_says_how_to_get_access(hub):
    hub.gated = True
    with pytest.raises(CheckpointError, match=r"gated.*hf auth login"):
        open_checkpoint(REPO)


def test_a_cached_model_opens_promptly_without_the_hub(hub, disconnect):
    online = open_checkpoint(REPO)
    disconnect()
    start = time.monotonic()
    assert open_checkpoint(REPO) == online
    assert time.monotonic() - start < 5


def test_an_uncached_model_without_the_hub_says_why(disconnect):
    disconnect()
    with pytest.raises(CheckpointError, match=r"cached model.*(HF_HUB_OFFLINE|can't be reached|HTTP 503)"):
        open_checkpoint(REPO)


def test_an_interrupted_download_is_named_offline_and_finished_online(hub):
    shard = max(open_checkpoint(REPO).tokenizer_file.parent.glob("*.safetensors"))
    shard.resolve().unlink()
    shard.unlink()
    hub.outage, hub.downloads = 503, []
    with pytest.raises(CheckpointError, match=f"cached copy.*{shard.name}.*503"):
        open_checkpoint(REPO)
    hub.outage = None
    open_checkpoint(REPO)
    assert hub.downloads == [shard.name]


def test_a_damaged_download_says_how_to_fetch_it_again(hub):
    shard = max(open_checkpoint(REPO).tokenizer_file.parent.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=f"hf download {REPO} {shard.name} --force-download"):
        open_checkpoint(REPO)


def test_a_cache_that_cannot_be_written_is_reported(hub, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    with pytest.raises(CheckpointError, match="HF_HOME"):
        open_checkpoint(REPO)


def test_a_new_commit_changes_the_fingerprint_only_if_it_changes_the_weights(hub):
    first = open_checkpoint(REPO).fingerprint
    hub.commit = "b" * 40
    assert open_checkpoint(REPO).fingerprint == first
    shard = max(file for file in hub.files if file.endswith(".safetensors"))
    hub.commit, hub.files[shard] = "c" * 40, hub.files[shard][:-4] + bytes(4)
    assert open_checkpoint(REPO).fingerprint != first
