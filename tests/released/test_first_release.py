"""What the first release computed and stored still holds: the same bits, and its caches and reports whole.

A reply's bits depend on the processor, so they can't be stored here. The release itself is taken from the
repository's history and run beside this code.
"""

import csv
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import pytest

from serving import GPT2, SMOL, tokenloom

pytestmark = pytest.mark.slow

RELEASE = "501f82b"
HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
PACKAGES = ("engine", "kernels", "weights", "bench")
FORMATS = {
    "bf16": {"dtype": "bf16"},
    "fp32": {"dtype": "fp32"},
    "int8": {"dtype": "bf16", "quantize": "int8"},
}
TINY_MODELS = (
    *("gpt2", "gpt2-untied", "llama", "llama-biased", "llama3", "llama3-old", "mistral"),
    *("mistral-linear-old", "qwen2", "qwen2-yarn-old", "qwen3", "qwen3-yarn"),
)
WINDOWED = ("mistral", "qwen2-yarn-old", "qwen3-yarn")
CASES = [*product(TINY_MODELS, FORMATS), (SMOL, "bf16"), (SMOL, "int8"), (GPT2, "fp32"), (GPT2, "int8")]
observe = runpy.run_path(str(HERE / "witness.py"))["observe"]


@pytest.fixture(scope="module")
def release():
    """The environment that runs it. Its folder is kept, and with it the kernels that it compiled."""
    folder = ROOT / "build" / f"release-{RELEASE}"
    if not folder.exists():
        archive = subprocess.run(["git", "archive", RELEASE, *PACKAGES], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs a clone whose history has {RELEASE}: run `git fetch --unshallow`")
        folder.parent.mkdir(exist_ok=True)
        unpacked = Path(tempfile.mkdtemp(dir=folder.parent))
        subprocess.run(["tar", "-x", "-C", unpacked], input=archive.stdout, check=True)
        unpacked.rename(folder)
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(folder / package) for package in PACKAGES)}


@pytest.fixture(scope="module")
def released(release, tiny, tmp_path_factory):
    """For each case: its model, options that name the cache which the release wrote, and what it said."""
    folder, cases = tmp_path_factory.mktemp("released"), {}
    for index, (model, format) in enumerate(CASES):
        options = FORMATS[format] | {"cache_dir": str(folder / str(index))}
        cases[f"{model} {format}"] = str(tiny(model)) if model in TINY_MODELS else model, options
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, HERE / "witness.py", folder / "cases.json"]
    said = json.loads(subprocess.check_output(command, env=release))
    assert f"release-{RELEASE}" in said["code"]
    return {name: (*case, said["cases"][name]) for name, case in cases.items()}


@pytest.mark.parametrize(("name", "format"), CASES)
def test_replies_have_its_bits_when_computed_afresh_and_when_read_from_its_disk_cache(released, name, format):
    model, options, said = released[f"{name} {format}"]
    assert observe(model, options | {"cache_dir": None}) == said

    def stored():
        return {path.name: path.read_bytes() for path in Path(options["cache_dir"]).glob("*/*.kv")}

    before = stored()
    # A prompt's last token is always computed, for its logits.
    assert observe(model, options) == {"bits": said["bits"], "computed": [1, 1, 1]}
    # A model with windows stores its two groups of layers apart, beside the files that hold both.
    assert before and before.items() <= stored().items()
    assert (stored() != before) == (name in WINDOWED)


def test_its_benchmark_report_renders_with_every_figure(release, tmp_path):
    def rendered(name, environment):
        out = tmp_path / name
        done = tokenloom("bench", "--render", HERE / "report-1.json", "--out", out, env=environment)
        assert done.returncode == 0, done.stderr
        figures = set()
        for file in ("summary.csv", "requests.csv"):
            rows = csv.DictReader((out / file).read_text("utf-8-sig").splitlines())
            figures |= {(file, number, *cell) for number, row in enumerate(rows) for cell in row.items()}
        return figures | set(re.findall(r"<(?:td|li|h2)>(.*?)<", (out / "report.html").read_text()))

    theirs = rendered("theirs", release)
    assert len(theirs) > 500
    assert theirs <= rendered("ours", None)
