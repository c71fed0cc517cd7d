import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from serving import SMOL, TEXT, serve, tokenloom
from tiny_models import save_tiny
from tokenloom.cli.terminal import printable

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def assert_one_clear_error(done, words):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert words in done.stderr.splitlines()[-1]


def test_serve_says_what_it_runs(server):
    for words in (f"{SMOL} (bf16)", "device", "kernels", "8,192 tokens", "KV cache", server.url):
        assert words in server.log


def test_generate_gives_the_same_text_from_a_model_and_from_a_server(server):
    ask = ("generate", "One, two, three,", "--max-tokens", 4)
    local = tokenloom(*ask, "--temperature", 0, "--model", SMOL)
    remote = tokenloom(
        *ask, "--url", server.url.removeprefix("http://"), env=os.environ | {"TOKENLOOM_TEMPERATURE": "0"}
    )
    assert local.stdout == remote.stdout == " four, five,\n"


def test_chat_remembers_earlier_turns_and_outlives_a_refused_one(server):
    typed = f"My name is Ada.\n{'oak ' * 9000}\nWhat is my name?\n"
    done = tokenloom(
        "chat", "--url", f"{server.url}/v1/", "--temperature", 0, "--max-tokens", 16, input=typed
    )
    assert "Ada" in done.stdout.split("> ")[3]
    assert "maximum context length" in done.stderr


def test_a_busy_port_is_one_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_clear_error(tokenloom("serve", "--port", taken.getsockname()[1]), "another --port")


def test_no_server_at_the_url_is_one_clear_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = tokenloom("generate", "Hi", "--url", f"127.0.0.1:{closed.getsockname()[1]}")
    assert_one_clear_error(done, "Is a server running there?")


def test_a_truncated_checkpoint_is_one_clear_error(tmp_path):
    weights = save_tiny("llama", tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_one_clear_error(tokenloom("serve", tmp_path, "--port", 0), "model.safetensors")


def test_too_little_memory_is_one_clear_error(tiny):
    done = tokenloom("serve", tiny("llama"), "--port", 0, "--kv-cache-tokens", 10**12)
    assert_one_clear_error(done, "Lower --kv-cache-tokens")


def test_a_reply_cannot_send_commands_to_the_terminal():
    assert printable("a\x1b[2J\r\x9b\n\tb") == "a\\x1b[2J\\r\\x9b\n\tb"


def test_a_built_wheel_serves_from_outside_the_checkout(tiny, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": ""}
    with serve(tiny("llama"), "--device", "cpu", cwd=tmp_path, env=environment) as server:
        assert (
            server.ok(TEXT, prompt="Hello", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        )
    imported = {
        cache.relative_to(tmp_path / "site").parts[0] for cache in (tmp_path / "site").rglob("__pycache__")
    }
    assert {"tokenloom", "tokenloom_kernels", "tokenloom_weights"} <= imported
