"""Weights that change but keep their path, size and time never find the blocks of those before them."""

import hashlib
import os
import shutil
from dataclasses import replace

import pytest

from driving import random_tokens
from gguf_models import twin_of
from serving import eventually
from tokenloom import LLM, SamplingParams
from tokenloom.cache import notes, provenance
from tokenloom.core import caches
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.weight_file import WeightFile

PROMPT = [200, *random_tokens(69, seed=1)]
PARAMS = SamplingParams(max_tokens=3, temperature=0, logprobs=3, ignore_eos=True)
HIT = len(PROMPT) - 1


class Model:
    """A copy of a tiny model, with a disk cache of its own."""

    def __init__(self, path, cache):
        self.path, self.cache = path, cache

    def ask(self, prompt=PROMPT, **options):
        with LLM(self.path, **{"device": "cpu", "cache_dir": self.cache} | options) as llm:
            reply = llm.generate(prompt, PARAMS)
        return reply.choices[0].tokens, reply.usage.cached_tokens

    def ask_as_the_release(self, prompt=PROMPT):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(caches, "bound_to_contents", lambda fingerprint, *_: fingerprint)
            return self.ask(prompt)

    def change(self, in_place=True):
        """Negates the embedding of the prompt's first token. To do so twice restores it."""
        checkpoint = open_checkpoint(self.path)
        row = checkpoint.read("embed.weight")[PROMPT[0]]
        old, new = row.numpy().tobytes(), (-row).numpy().tobytes()
        (file,) = [file for file in checkpoint.files if old in file.path.read_bytes()]
        changed = file.path.read_bytes().replace(old, new)
        if not in_place:
            file.path.unlink()
        file.path.write_bytes(changed)
        os.utime(file.path, ns=(file.modified_ns, file.modified_ns))
        assert open_checkpoint(self.path).fingerprint == checkpoint.fingerprint


@pytest.fixture
def copy(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "TICK_SECONDS", 0)  # so that even these fresh files' digests are noted

    def make(name="llama"):
        if name == "gguf":
            return Model(twin_of(tiny("llama")).write(tmp_path / "tiny.gguf"), tmp_path / "cache")
        return Model(shutil.copytree(tiny(name), tmp_path / "model"), tmp_path / "cache")

    return make


@pytest.mark.parametrize(("name", "in_place"), [("llama", True), ("llama3", False), ("gguf", True)])
def test_one_changed_row_misses_and_the_first_weights_hit_again_when_they_return(copy, name, in_place):
    model = copy(name)
    first, _ = model.ask()
    model.change(in_place)
    second, cached = model.ask()
    assert (second, cached) == model.ask(cache_dir=None) and second != first
    model.change(in_place)
    assert model.ask() == (first, HIT)


def test_unchanged_weights_are_read_for_their_digest_once_and_a_lost_note_costs_no_hit(copy, monkeypatch):
    model, read, digest = copy(), [], WeightFile.digest
    monkeypatch.setattr(WeightFile, "digest", lambda file: read.append(file) or digest(file))
    assert (model.ask(cache_dir=None)[1], len(read)) == (0, 0)
    assert (model.ask()[1], model.ask()[1], len(read)) == (0, HIT, 1)
    for note in (model.cache / notes.FOLDER).iterdir():
        note.write_bytes(b"")
    assert (model.ask()[1], len(read)) == (HIT, 2)


def test_a_change_time_that_an_image_made_up_vouches_for_nothing(copy, monkeypatch):
    at = WeightFile.at
    monkeypatch.setattr(WeightFile, "at", staticmethod(lambda path: replace(at(path), changed_ns=10**9)))
    model = copy()
    model.ask()
    model.change()
    assert model.ask()[1] == 0


def test_weights_that_change_while_they_load_leave_nothing_for_the_new_ones(copy, monkeypatch, caplog):
    model, probe = copy(), caches.probe
    with monkeypatch.context() as patch:
        patch.setattr(caches, "probe", lambda runner: model.change() or probe(runner))
        model.ask()
    assert "weights changed" in caplog.text and model.ask()[1] == 0


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_released_cache_goes_to_the_weights_that_wrote_it_and_to_no_later_ones(copy, name):
    model = copy(name)
    first, _ = model.ask_as_the_release()
    assert model.ask() == (first, HIT)
    model.change()
    for path in model.cache.glob("*/*.kv"):
        path.touch()  # as a copy of the folder would
    assert model.ask()[1] == 0
    model.change()
    assert model.ask() == (first, HIT)


def test_what_the_heir_writes_after_the_folder_was_cleared_is_still_only_its_own(copy):
    model = copy()
    model.ask_as_the_release([5] * 40)
    with LLM(model.path, device="cpu", cache_dir=model.cache) as llm:
        model.change()
        shutil.rmtree(model.cache)
        llm.generate(PROMPT, PARAMS)
    assert list(model.cache.glob("*/*.kv")) and model.ask() == model.ask(cache_dir=None)


def test_a_released_cache_misses_if_the_weights_changed_after_any_of_it_was_used(copy):
    model = copy()
    model.ask_as_the_release()
    model.change()
    model.ask_as_the_release([*PROMPT[:32], 5])  # which makes the first block look recent
    assert model.ask() == model.ask(cache_dir=None)


def test_a_released_cache_misses_if_older_weights_were_moved_into_place(copy, tmp_path):
    model = copy()
    other = Model(shutil.copytree(model.path, tmp_path / "other"), None)
    other.change()
    model.ask_as_the_release()
    shutil.rmtree(model.path)
    written = max(path.stat().st_mtime for path in model.cache.glob("*/*.kv"))
    eventually(lambda: tmp_path.touch() or tmp_path.stat().st_mtime > written)  # the file system's clock lags
    other.path.rename(model.path)
    assert model.ask()[1] == 0


@pytest.mark.parametrize("changes", [1, 2])
def test_a_released_cache_hits_with_a_newer_blob_if_that_is_true_to_its_name(copy, tmp_path, changes):
    model = copy()
    link = model.path / "model.safetensors"
    link.symlink_to(link.rename(tmp_path / hashlib.sha256(link.read_bytes()).hexdigest()))
    model.ask_as_the_release()
    for _ in range(changes):
        model.change()
    assert model.ask()[1] == (HIT if changes == 2 else 0)
