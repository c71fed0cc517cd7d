"""Real coding agents, set up by `tokenloom connect`, each call a tool through the server.

They run what a model tells them to, and they call their makers' hosts. So `make test-agents` puts them and
the server in a network namespace with only loopback, and each gets an empty environment, a scratch home and
its read-only mode. The model is tiny and random. A proxy records the traffic, and scripts each reply.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from scripted import TEMPLATES, Script
from serving import serve_here
from tiny_models import save_tiny
from tokenloom.cli.agent_settings import AGENTS, KEY_VARIABLE, Served
from tokenloom.options import Options
from tokenloom.service.service import Service

pytestmark = [pytest.mark.agents, pytest.mark.slow]

HERE = Path(__file__).parent
PROGRAMS = HERE.parents[1] / "build/agents/node_modules/.bin"
CONTEXT = 131_072  # the tiny model's tokens are about a character each
MODEL, KEY = "owner/name:Q4_K_M", "open-sesame"
TASK, SECRET, ANSWER = "When is high tide?", "nineteen past four", "After lunch."


@dataclass
class Agent:
    command: list
    files: dict  # by their paths in its home
    tool: str  # as the model knows it
    arguments: dict


def printed(agent, url):
    """The file and the text that `tokenloom connect` gives."""
    return AGENTS[agent](Served(url, {MODEL: CONTEXT}, needs_key=True))[:2]


def codex(url, notes):
    file, config = printed("codex", url)
    config += f"""
        [mcp_servers.almanac]
        command = "{sys.executable}"
        args = ["{HERE / "mcp_server.py"}"]
        required = true
    """
    command = ["codex", "exec", "--sandbox", "read-only", "--skip-git-repo-check", TASK]
    return Agent(command, {file: config}, "mcp__almanac__tide", {"harbour": "Hammerfest"})


def opencode(url, notes):
    file, text = printed("opencode", url)
    denied = {"permission": {"edit": "deny", "bash": "deny"}}  # its plan mode would still run commands
    command = ["opencode", "run", "--agent", "plan", TASK]
    return Agent(
        command, {file: json.dumps(json.loads(text) | denied)}, "read", {"filePath": notes, "limit": 200000}
    )


def qwen(url, notes):
    command = ["qwen", "--approval-mode", "plan", TASK]
    return Agent(command, dict([printed("qwen", url)]), "read_file", {"file_path": notes, "limit": 200000})


def pi(url, notes):
    flags = ["--offline", "--provider", "tokenloom", "--model", MODEL, "--no-session", "--tools", "read"]
    return Agent(
        ["pi", *flags, "-p", TASK], dict([printed("pi", url)]), "read", {"path": notes, "limit": 200000}
    )


@dataclass
class Turn:
    request: dict
    status: int = 0
    reply: str = ""

    @property
    def events(self):
        return [json.loads(line[6:]) for line in self.reply.splitlines() if line.startswith("data: {")]

    @property
    def argument_pieces(self):
        events = self.events
        deltas = [choice["delta"] for event in events for choice in event.get("choices", ())]
        pieces = [call["function"].get("arguments") for each in deltas for call in each.get("tool_calls", ())]
        pieces += [e["delta"] for e in events if e.get("type") == "response.function_call_arguments.delta"]
        return list(filter(None, pieces))

    @property
    def prompt_and_cached(self):
        usage = [found for event in self.events if (found := event.get("response", event).get("usage"))][-1]
        name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
        return usage[name], usage[f"{name}_details"]["cached_tokens"]


class Proxy(BaseHTTPRequestHandler):
    """Has the model make the call when it is first offered tools, and answer every other request."""

    def do_POST(self):
        proxy, turn = self.server, Turn(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        if (self.headers["authorization"], turn.request["model"]) != (f"Bearer {KEY}", MODEL):
            return self.send_error(401, "The key or the model is not the one in the settings")
        with proxy.lock:  # the model has one script, and an agent may ask for a title as it works
            first = turn.request.get("tools") and not any(each.request.get("tools") for each in proxy.turns)
            proxy.turns.append(turn)
            proxy.behind.script.text = f"<tool_call>\n{proxy.call}\n</tool_call>" if first else ANSWER
            body = dict(turn.request)
            if first and proxy.cap:
                names = ["max_output_tokens"] if "input" in body else ["max_tokens", "max_completion_tokens"]
                body |= dict.fromkeys(names, proxy.cap)
            response = proxy.behind.http.post(self.path, json=body, timeout=600)
            turn.status, turn.reply = response.status_code, response.text
        # If the tool didn't reach the model, the grammar has made it call another, at random.
        if "".join(turn.argument_pieces) not in proxy.call:
            turn.status = 400
            return self.send_error(400, "The model made a call that wasn't scripted")
        self.send_response(turn.status)
        self.send_header("content-type", response.headers["content-type"])
        self.end_headers()
        return self.wfile.write(response.content)

    def log_message(self, *arguments):
        pass


@contextmanager
def proxy_for(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.behind, proxy.lock, proxy.turns, proxy.cap = server, threading.Lock(), [], None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture(scope="module", params=[False, True], ids=["whole", "tool-stream"])
def server(request, tmp_path_factory):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("The agents could reach the network from here. Run them with `make test-agents`.")
    shape = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    folder = save_tiny("llama", tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT, **shape)
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    options = Options(device="cpu", kv_cache_tokens=3 * CONTEXT, tool_stream=request.param)
    with closing(Service(folder, options)) as service, serve_here(service) as running:
        running.script, running.tokenizer = Script(service), service.prompts.tokenizer
        running.tool_stream = request.param
        yield running


def run(set_up, server, scratch, cut_off=False):
    """The agent's exit status and output, and the turns in which it offered tools."""
    home, folder = scratch / "home", scratch / "folder"
    folder.mkdir()
    (notes := folder / "notes.txt").write_text(f"High tide is at {SECRET}.\n")
    with proxy_for(server) as proxy:
        agent = set_up(f"http://127.0.0.1:{proxy.server_port}/v1", str(notes))
        for name, text in agent.files.items():
            (home / name).parent.mkdir(parents=True)
            (home / name).write_text(text)
        proxy.call = json.dumps({"name": agent.tool, "arguments": agent.arguments})
        if cut_off:  # inside the last value, where closing the brackets would make a call that runs
            proxy.cap = len(server.tokenizer.encode_within(f"<tool_call>\n{proxy.call[:-5]}", frozenset()))
        path = os.pathsep.join([str(PROGRAMS), str(Path(shutil.which("node")).parent), os.defpath])
        environment = {"HOME": str(home), "PATH": path, KEY_VARIABLE: KEY}
        with open(scratch / "output", "w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                agent.command, cwd=folder, env=environment, start_new_session=True, **streams
            )
        try:
            status = process.wait(600)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    said = (scratch / "output").read_text()
    print(said)  # which pytest shows if the test fails
    assert [turn.reply for turn in proxy.turns if turn.status != 200] == []
    assert list(folder.iterdir()) == [notes]
    return status, said, [turn for turn in proxy.turns if turn.request.get("tools")]


@pytest.mark.parametrize("agent", [codex, opencode, qwen, pi])
def test_an_agent_runs_a_tool_and_its_second_turn_is_cached(agent, server, tmp_path):
    status, said, (first, second, *_) = run(agent, server, tmp_path)
    assert status == 0 and ANSWER in said
    assert first.request["stream"] and second.request["stream"]
    assert (len(first.argument_pieces) > 1) == server.tool_stream
    assert SECRET not in json.dumps(first.request) and SECRET in json.dumps(second.request)
    prompt, cached = second.prompt_and_cached
    print(f"The second turn had {cached} of its {prompt} tokens cached.")
    assert cached > first.prompt_and_cached[0]  # so the model's own call is reused too


@pytest.mark.parametrize("agent", [codex, opencode, qwen, pi])
def test_an_agent_never_runs_a_call_that_was_cut_off(agent, server, tmp_path):
    _, said, (first, *later) = run(agent, server, tmp_path, cut_off=True)
    assert bool(first.argument_pieces) == server.tool_stream
    assert SECRET not in said + json.dumps([turn.request for turn in later])
