"""What a user is told about a card that can't be used. The card and its driver are stand-ins."""

import pytest
import torch

from tokenloom import LoadError
from tokenloom.devices.choice import choose_device
from tokenloom.options import Options


@pytest.fixture
def card(tmp_path, monkeypatch):
    for name, script in {"nvidia-smi": "echo 'NVIDIA GeForce RTX 4090, 535.10'", "gcc": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 9))


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (
            lambda patch: patch.setattr(torch.version, "cuda", None),
            "built without CUDA. Install a CUDA build",
        ),
        (
            lambda patch: patch.setattr(torch.cuda, "init", old_driver),
            "Install an NVIDIA driver for CUDA 13.0",
        ),
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5)), "card is sm_75"),
        (lambda patch: patch.setenv("CC", "absent"), "needs a C compiler. Install gcc"),
    ],
)
def test_an_unusable_card_is_explained_and_never_passed_over_in_silence(
    card, monkeypatch, caplog, spoil, words
):
    spoil(monkeypatch)
    assert choose_device(Options()).type == "cpu"
    assert "RTX 4090 (driver 535.10)" in caplog.text
    assert words in caplog.text
    with pytest.raises(LoadError, match=words):
        choose_device(Options(device="cuda"))


def test_the_reference_kernels_need_no_compiler(card, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    assert choose_device(Options(kernels="reference")).type == "cuda"
