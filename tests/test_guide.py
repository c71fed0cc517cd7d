"""The guide's scripts run, and give the engine's tokens."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from serving import GPT2
from tokenloom import LLM, SamplingParams

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[1] / "docs/guide"
TEXT = "Rain fell on the roof, and rain fell on the road, and rain"

REUSING, GUESSING = {"prefix_hashing.py", "tiny_server.py"}, {"speculation.py", "tiny_server.py"}


@pytest.fixture(scope="module")
def expected():
    with LLM(GPT2, device="cpu") as llm:
        return [
            token.id
            for token in llm.generate(TEXT, SamplingParams(max_tokens=16, temperature=0)).choices[0].tokens
        ]


@pytest.mark.parametrize("script", sorted(path.name for path in GUIDE.glob("*.py")))
def test_a_chapter_gives_the_engines_tokens(script, expected):
    output = subprocess.check_output([sys.executable, GUIDE / script, TEXT], text=True)
    assert json.loads(output.splitlines()[-1]) == expected
    assert re.findall(r"Found (\d+)", output) == (["0", "12"] if script in REUSING else [])
    runs = [int(count) for count in re.findall(r"16 tokens in (\d+) runs", output)]
    assert (bool(runs) and max(runs) < 16) == (script in GUESSING)
