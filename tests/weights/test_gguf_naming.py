"""Finding a GGUF model on disk, and on the Hub."""

import os
import shutil
from pathlib import Path

import pytest

from mock_hub import REPO
from tokenloom_weights.checkpoint import open_checkpoint
from tokenloom_weights.folder import Folder
from tokenloom_weights.gguf_files.naming import choose
from tokenloom_weights.spec import CheckpointError

FILES = [
    *(f"M-7B-{tag}.gguf" for tag in ("Q4_K_M", "Q4_K", "BF16", "Q4_0", "Q4_0_4_4", "UD-Q4_K_XL", "IQ4_XS")),
    *("m-7b.q5_k_m.GGUF", "m_7b_q6_k-imatrix.gguf", "M-7B-Q2_K.gguf", "M-7B-Q2_K-00001-of-00002.gguf"),
    *("Q8_0/M-00001-of-00002.gguf", "Q8_0/M-00002-of-00002.gguf", "M-7B-Q3_K_S.gguf", "M-3B-Q3_K_S.gguf"),
    *("mmproj-M-7B-F16.gguf", "mmproj-Q4_K_M.gguf", "imatrix.gguf", "plain.gguf", "config.json"),
    *("._M-7B-Q4_K_M.gguf", "M-7B-IQ3_M_imat.gguf", "eagle3-M-7B-F16.gguf", "MTP/mtp-M-7B-Q8_0.gguf"),
]
LISTING = Folder(REPO, Path(), frozenset(FILES))


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "M-7B-Q4_K_M.gguf"),
        ("q4_k", "M-7B-Q4_K.gguf"),
        ("Q4_0", "M-7B-Q4_0.gguf"),
        ("ud-q4_k_xl", "M-7B-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "M-7B-UD-Q4_K_XL.gguf"),
        ("Q5_K_M", "m-7b.q5_k_m.GGUF"),
        ("Q6_K", "m_7b_q6_k-imatrix.gguf"),
        ("IQ3_M", "M-7B-IQ3_M_imat.gguf"),
        ("Q2_K", "M-7B-Q2_K.gguf"),
        ("Q8_0", "Q8_0/M-00001-of-00002.gguf"),
        ("m-3b-q3_k_s", "M-3B-Q3_K_S.gguf"),
        ("plain.gguf", "plain.gguf"),
    ],
)
def test_a_tag_picks_its_own_file(tag, file):
    assert choose(LISTING, tag) == file


@pytest.mark.parametrize("tag", ["F16", "Q4_XS", "Q4", "imatrix"])
def test_a_tag_that_no_model_has_is_answered_with_those_that_there_are(tag):
    with pytest.raises(
        CheckpointError, match=f"has no {tag} file.*BF16, IQ3_M, IQ4_XS, Q2_K, .*plain.gguf"
    ) as caught:
        choose(LISTING, tag)
    assert "mmproj" not in str(caught.value)


def test_a_drafter_is_not_offered_as_the_model():
    files = frozenset({"gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-BF16.gguf"})
    with pytest.raises(CheckpointError, match=r"It has MXFP4\.$"):
        choose(Folder(REPO, Path(), files), None)


def test_a_tag_that_two_models_have_is_answered_with_their_files():
    with pytest.raises(CheckpointError, match=r"several Q3_K_S.*M-3B-Q3_K_S.gguf, M-7B-Q3_K_S.gguf"):
        choose(LISTING, "Q3_K_S")


def test_a_file_is_found_by_its_path_its_folder_or_its_first_bytes(twin, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = twin.write(tmp_path / "Tiny-F32.GGUF")
    for stray in ("config.json", "mmproj-F16.gguf"):
        (tmp_path / stray).write_text("{}")
    first = open_checkpoint(path)
    assert first.name == "Tiny-F32"
    assert all(open_checkpoint(model) == first for model in ("~/Tiny-F32.GGUF", tmp_path, f"{tmp_path}:f32"))
    blob = open_checkpoint(shutil.copy(path, tmp_path / "sha256-0123"))
    assert (blob.name, blob.spec) == ("sha256-0123", first.spec)


@pytest.fixture
def parts(twin, tmp_path):
    """The first holds no tensor."""
    (tmp_path / "split/F32").mkdir(parents=True)
    twin.write(tmp_path / "split/F32/tiny.gguf", split_max_tensors=12, small_first_shard=True)
    return sorted(tmp_path.glob("split/F32/*"))


def test_any_part_opens_a_split_model_and_every_part_is_in_its_fingerprint(twin, parts, tmp_path):
    whole, split = open_checkpoint(twin.write(tmp_path / "whole.gguf")), open_checkpoint(parts[0])
    assert (len(parts), split.name) == (3, "tiny")
    assert all(split.read(name).equal(whole.read(name)) for name in whole.spec.tensor_shapes())
    assert open_checkpoint(parts[2]) == split
    assert open_checkpoint(tmp_path / "split").fingerprint == split.fingerprint
    os.utime(parts[2], (0, 0))
    assert open_checkpoint(parts[0]).fingerprint != split.fingerprint


def test_a_file_takes_no_tag(parts):
    with pytest.raises(CheckpointError, match="Leave out :Q4_K_M"):
        open_checkpoint(f"{parts[0]}:Q4_K_M")


def test_a_missing_or_renamed_part_is_named(parts):
    renamed = parts[1].rename(parts[1].with_name("blob"))
    with pytest.raises(CheckpointError, match=r"has no tiny-00002-of-00003.gguf.*split into 3"):
        open_checkpoint(parts[0])
    with pytest.raises(CheckpointError, match="is part 2 of 3"):
        open_checkpoint(renamed)


@pytest.fixture
def gguf_hub(hub, twin, parts, tmp_path):
    hub.files = {f"F32/{part.name}": part.read_bytes() for part in parts} | {"config.json": b"{}"}
    for tag, kind in {"Q4_K_M": "Q4_0", "Q8_0": "Q8_0"}.items():
        hub.files[f"tiny-{tag}.gguf"] = twin.write(tmp_path / "tiny.gguf", kind).read_bytes()
    return hub


def test_a_tag_downloads_its_files_alone_and_only_once(gguf_hub, parts):
    first = open_checkpoint(f"{REPO}:q8_0")
    assert (first.name, first.block_types) == (f"{REPO}:Q8_0", ("Q8_0",))
    assert open_checkpoint(f"hf.co/{REPO.title()}:Q8_0") == first
    assert open_checkpoint(f"hf://{REPO}:Q8_0") == first
    assert (
        open_checkpoint(f"https://huggingface.co/{REPO}/resolve/main/tiny-Q8_0.gguf?download=true") == first
    )
    assert open_checkpoint(f"https://huggingface.co/{REPO}/tree/main") == open_checkpoint(REPO)
    assert open_checkpoint(REPO).name == f"{REPO}:Q4_K_M"
    assert open_checkpoint(f"{REPO}:f32").read("final_norm.weight").shape == (32,)
    assert gguf_hub.downloads == ["tiny-Q8_0.gguf", "tiny-Q4_K_M.gguf", *(f"F32/{p.name}" for p in parts)]


def test_a_mirror_without_ranges_serves_too(gguf_hub):
    gguf_hub.serves_ranges = False
    assert open_checkpoint(REPO).block_types == ("Q4_0",)


def test_a_repository_without_the_default_tag_lists_what_it_has(gguf_hub):
    del gguf_hub.files["tiny-Q4_K_M.gguf"]
    with pytest.raises(CheckpointError, match=f"no Q4_K_M file.*{REPO}:F32. It has F32, Q8_0"):
        open_checkpoint(REPO)


def test_what_a_header_or_a_listing_shows_is_refused_before_any_download(gguf_hub, twin, parts, tmp_path):
    unknown = twin.set({"tokenizer.ggml.pre": "novel"}).write(tmp_path / "tiny.gguf")
    gguf_hub.files["tiny-Q4_K_M.gguf"] = unknown.read_bytes()
    gguf_hub.files["tiny-Q8_0.gguf"] = gguf_hub.files["tiny-Q8_0.gguf"][:-1]
    del gguf_hub.files[f"F32/{parts[0].name}"]
    for tag, message in {
        "Q4_K_M": "novel",
        "Q8_0": "truncated.*on the Hub",
        "F32": "no F32/tiny-00001",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(f"{REPO}:{tag}")
    assert gguf_hub.downloads == []


def test_a_gated_file_says_how_to_get_access(gguf_hub):
    gguf_hub.gated = True
    with pytest.raises(CheckpointError, match=r"gated.*hf auth login"):
        open_checkpoint(REPO)


@pytest.mark.parametrize("disconnect", ["offline mode", "outage"], indirect=True)
def test_files_cached_at_different_commits_open_without_the_hub(gguf_hub, disconnect):
    default = open_checkpoint(REPO)
    gguf_hub.commit = "b" * 40
    split = open_checkpoint(f"{REPO}:F32")
    disconnect()
    assert (open_checkpoint(REPO), open_checkpoint(f"{REPO.upper()}:f32")) == (default, split)
    with pytest.raises(CheckpointError, match=r"cached copy.*no Q8_0 file.*(HF_HUB_OFFLINE|503)"):
        open_checkpoint(f"{REPO}:Q8_0")


def test_a_header_that_is_refused_once_is_asked_for_again(gguf_hub):
    refusals = [429]
    gguf_hub.refusal = lambda path: path.endswith(".gguf") and refusals and refusals.pop()
    assert (open_checkpoint(REPO).name, refusals) == (f"{REPO}:Q4_K_M", [])
