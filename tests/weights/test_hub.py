"""Downloading, against a small Hub on loopback and an empty cache."""

import shutil
import time

import pytest
from huggingface_hub import constants, hf_hub_download

from mock_hub import REPO
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.spec import CheckpointError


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


def test_an_uncached_model_without_the_hub_says_why(disconnect, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    disconnect()
    with pytest.raises(CheckpointError, match=r"cached model.*(HF_HUB_OFFLINE|can't be reached|HTTP 503)"):
        open_checkpoint(REPO)


def test_an_interrupted_download_is_named_offline_and_finished_online(hub, tmp_path):
    open_checkpoint(REPO)
    shard = max(tmp_path.glob("cache/*/snapshots/*/*.safetensors"))
    shard.resolve().unlink()
    shard.unlink()
    hub.outage, hub.downloads = 503, []
    with pytest.raises(CheckpointError, match=f"cached copy.*{shard.name}.*503"):
        open_checkpoint(REPO)
    hub.outage = None
    open_checkpoint(REPO)
    assert hub.downloads == [shard.name]


def test_a_damaged_download_says_how_to_fetch_it_again(hub, tmp_path):
    open_checkpoint(REPO)
    shard = max(tmp_path.glob("cache/*/snapshots/*/*.safetensors"))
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


@pytest.mark.parametrize("failing", ["tokenizer.json", ".safetensors"])
def test_an_update_that_fails_midway_leaves_the_older_copy_usable_offline(hub, monkeypatch, failing):
    older = open_checkpoint(REPO)
    file = max(file for file in hub.files if file.endswith(failing))
    hub.commit, hub.files[file] = "b" * 40, hub.files[file] + b" "
    hub.refusal = lambda path: path.endswith(file) and 500
    with pytest.raises(CheckpointError, match=f"Can't download {file}"):
        open_checkpoint(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO).recipes == older.recipes


def test_a_copy_that_was_downloaded_by_commit_opens_offline(hub, monkeypatch):
    for file in hub.files:
        hf_hub_download(REPO, file, revision=hub.commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint(REPO).name == REPO


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json", "tokenizer_config.json"])
def test_offline_a_file_is_missed_aloud_unless_the_model_is_known_to_have_none(hub, tmp_path, caplog, file):
    hub.files |= {"chat_template.jinja": b"{{ messages }}", "tokenizer_config.json": b"{}"}
    del hub.files[file]
    open_checkpoint(REPO)
    hub.outage = 503
    open_checkpoint(REPO)
    assert "cached copy" not in caplog.text
    shutil.rmtree(*tmp_path.glob("cache/*/.no_exist"))
    open_checkpoint(REPO)
    assert f"cached copy of {REPO} has no {file}" in caplog.text


@pytest.mark.parametrize("status", [429, 503])
def test_the_listing_is_retried_only_when_there_is_no_copy_to_fall_back_on(hub, status):
    refusals = [status]
    hub.refusal = lambda path: refusals and refusals.pop()
    open_checkpoint(REPO)
    refusals.append(status)
    open_checkpoint(REPO)
    assert (refusals, len(hub.waits)) == ([], 1)


def test_a_slow_listing_is_waited_for_as_long_as_the_user_has_set(hub, monkeypatch):
    monkeypatch.setattr("tokenloom_weights.hub.LISTING_TIMEOUT_S", 0.001)
    hub.refusal = lambda path: time.sleep(0.1 * path.startswith("/api"))
    open_checkpoint(REPO)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 600)
    hub.commit = "b" * 40
    assert hub.commit in repr(open_checkpoint(REPO).recipes)


def test_a_file_too_large_for_plain_http_says_to_use_xet(hub, monkeypatch):
    monkeypatch.setattr(constants, "MAX_HTTP_DOWNLOAD_SIZE", 100_000)
    with pytest.raises(CheckpointError, match=r"safetensors.*50 GB.*HF_HUB_DISABLE_XET"):
        open_checkpoint(REPO)
