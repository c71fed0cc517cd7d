import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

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
