"""`tokenloom agent` against a scripted server, and once against the real one."""

import json
import os
import pty
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from subprocess import DEVNULL

import psutil
import pytest
from typer.testing import CliRunner

from serving import eventually, tokenloom
from tokenloom.agent.outline import outline_of
from tokenloom.cli import program

CUT_OFF = ("read", '{"path": "a.')


class Scripted(BaseHTTPRequestHandler):
    """Says the script's next step: a text, or a call in two halves. A token is three characters."""

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "scripted", "max_model_len": self.server.stated}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if (tokens := len(json.dumps(body["messages"])) // 3) > self.server.limit:
            return self.answer(400, "This model's maximum context length is short")
        self.server.bodies.append(body)
        step = "Done." if body["tool_choice"] == "none" else next(self.server.script, "Done.")
        if isinstance(step, str):
            deltas = [{"content": step}]
        else:
            text = step[1] if isinstance(step[1], str) else json.dumps(step[1])
            parts = [{"name": step[0], "arguments": text[:4]}, {"arguments": text[4:]}]
            deltas = [{"tool_calls": [{"index": 0, "id": "c", "function": part}]} for part in parts]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas] + [
            {"choices": [{"finish_reason": "stop"}]}
        ]
        if step == CUT_OFF:
            chunks[-1] = {"error": {"code": "tool_call_cut_off"}}
        usage = {
            "prompt_tokens": tokens,
            "completion_tokens": 5,
            "prompt_tokens_details": {"cached_tokens": 7},
        }
        return self.answer(
            200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in [*chunks, {"usage": usage}])
        )

    def log_message(self, *arguments):
        pass


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "secret").write_text("password")
    (folder := tmp_path / "work").mkdir()
    (folder / "a.py").write_bytes(b"x = 1\r\ny = 2\r\n")
    return folder


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script, server.bodies, server.limit, server.stated = iter([]), [], 10**6, None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def agent(folder, scripted):
    def run(script, *flags, limit=10**6, stated=None, stdin=DEVNULL, plain=False):
        scripted.script, scripted.bodies, scripted.limit, scripted.stated = iter(script), [], limit, stated
        url, form = f"127.0.0.1:{scripted.server_port}", [] if plain else ["--json"]
        done = tokenloom("agent", "The task.", "--dir", folder, "--url", url, *form, *flags, stdin=stdin)
        assert "Traceback" not in done.stderr, done.stderr
        done.events, done.bodies = (
            [] if plain else list(map(json.loads, done.stdout.splitlines())),
            scripted.bodies,
        )
        done.results = [event["result"] for event in done.events if event["type"] == "tool_end"]
        return done

    return run


READ, EDIT = ("read", {"path": "a.py"}), ("edit", {"path": "a.py", "old": "1\ny", "new": "3\nz"})


def test_the_loop_reports_in_order_and_its_history_only_grows(agent, folder):
    (folder / "AGENTS.md").write_text("Be brief.\r\n", "utf-16")
    done = agent([READ, ("read", {"path": "./a.py"}), EDIT, READ], "--allow", "edit")
    turn = ["turn_start", "message_start", "message_end", "tool_start", "tool_update", "tool_end", "turn_end"]
    end = ["turn_start", "message_start", "message_update", "message_end", "turn_end", "agent_end"]
    assert [event["type"] for event in done.events] == ["agent_start", "agent_update", *turn * 4, *end]
    assert (done.returncode, done.events[-1]["answer"]) == (0, "Done.")
    for before, after in pairwise(done.bodies):
        assert (after["messages"][:-2], after["tools"]) == (before["messages"], before["tools"])
    system, *messages = done.bodies[-1]["messages"]
    assert system["content"].endswith("Be brief.")
    first, again, _, changed = (message["content"] for message in messages if message["role"] == "tool")
    assert (first, "unchanged" in again, changed) == ("x = 1\ny = 2", True, "x = 3\nz = 2")
    assert (folder / "a.py").read_bytes() == b"x = 3\r\nz = 2\r\n"


def test_a_streamed_call_that_is_cut_off_is_not_run(agent):
    done = agent([CUT_OFF])
    assert (done.results, done.events[-1]["reason"]) == ([], "cut_off")


def test_a_thinking_budget_is_sent_only_when_given(agent):
    assert not {"thinking_budget", "chat_template_kwargs", "seed"} & agent([]).bodies[0].keys()
    body = agent([], "--thinking-budget", 0).bodies[0]
    assert (body["thinking_budget"], body["chat_template_kwargs"]) == (0, {"enable_thinking": False})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("HuggingFaceTB/SmolLM3-3B", "int4", 0)),
        (["--quantize", "none", "--thinking-budget", "9"], ("HuggingFaceTB/SmolLM3-3B", "none", 9)),
        (["--model", "mine"], ("mine", "none", None)),
    ],
)
def test_only_the_default_model_is_rounded_and_kept_from_reasoning(
    scripted, folder, monkeypatch, flags, expected
):
    started = []

    def child_server(model, options):
        started.extend([model, options.quantize])
        return nullcontext({"URL": f"127.0.0.1:{scripted.server_port}"})

    command = import_module("tokenloom.cli.agent")
    monkeypatch.setattr(command, "child_server", child_server)
    monkeypatch.setattr(command, "unwind_on_signals", lambda: None)
    done = CliRunner().invoke(program(), ["agent", "The task.", "--dir", str(folder), *flags])
    assert done.exit_code == 0, done.output
    assert (*started, scripted.bodies[0].get("thinking_budget")) == expected


def test_no_path_leads_out_of_the_folder(agent, folder):
    for name, target in (("link", "../secret"), ("up", ".."), ("dangling", "../new"), ("loop", "loop")):
        (folder / name).symlink_to(target)
    paths = [
        "../secret",
        str(folder.parent / "secret"),
        "link",
        "up/secret",
        "dangling",
        "../work2",
        "loop/../link",
    ]
    calls = [(tool, {"path": path}) for tool in ("read", "outline", "list") for path in paths]
    calls += [("edit", {"path": path, "old": "", "new": "x"}) for path in paths]
    *refused, searched = agent(
        [*calls, ("search", {"text": "password"})], "--allow", "edit", "--max-turns", 40
    ).results
    assert ["outside the folder" in result for result in refused] == [True] * len(calls)
    assert searched.startswith("No line")
    assert sorted(path.name for path in folder.parent.iterdir()) == ["secret", "work"]
    (folder / "AGENTS.md").symlink_to("../secret")
    assert "AGENTS.md can't be loaded" in agent([]).stderr


def test_edit_and_run_need_an_answer_or_allow_and_a_hook_can_veto_anything(agent, folder):
    script = [EDIT, ("run", {"command": "touch made"})]
    assert all("Nobody is there" in result for result in agent(script).results)
    vetoed = agent(
        [READ, *script], "--allow", "edit,run", "--hook", "grep -q '\"read\"' || { echo Never; false; }"
    )
    assert [result.endswith("vetoed it. Never") for result in vetoed.results] == [False, True, True]
    assert not (folder / "made").exists()
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n Y \n")
    assert "said no" in agent(script, stdin=terminal).results[0]
    assert ((folder / "made").exists(), (folder / "a.py").read_text()) == (True, "x = 1\ny = 2\n")


def test_failures_go_back_to_the_model(agent, folder):
    os.mkfifo(folder / "pipe")
    failures = {
        "no tool": ("fly", {}),
        "must be a JSON object": ("read", '{"path": '),
        "that fits": ("read", {"path": 7}),
        "no file": ("read", {"path": "pipe"}),
        "null": ("read", {"path": "a\0"}),
        "2 times": ("edit", {"path": "a.py", "old": " = ", "new": ""}),
        "status 3.\nbad": ("run", {"command": "echo bad >&2; exit 3"}),
    }
    done = agent(failures.values(), "--allow", "edit", "--allow", "run")
    for words, body in zip(failures, done.bodies[1:], strict=True):
        assert words in body["messages"][-1]["content"]
    assert done.returncode == 0


def test_run_is_stopped_with_its_children_and_output_is_capped_and_paged(agent, folder):
    (folder / "long").write_text("".join(f"line {n}\n" for n in range(1, 5001)))
    flood = ("run", {"command": "sleep 600 & echo $! > pid; yes"})
    script = [
        flood,
        ("search", {"text": "LINE"}),
        ("read", {"path": "long"}),
        ("read", {"path": "long", "line": 5000}),
    ]
    results = agent(script, "--allow", "run", "--run-seconds", 0.5).results
    assert max(map(len, results)) < 4200
    assert ("stopped after 0.5" in results[0], "were cut" in results[1], results[3]) == (
        True,
        True,
        "line 5000",
    )
    *_, last, hint = results[2].split("\n")
    assert f"from line {int(last.split()[1]) + 1} " in hint
    pid = int((folder / "pid").read_text())
    eventually(lambda: not any(p.pid == pid and p.status() != "zombie" for p in psutil.process_iter()))


def test_repeats_and_the_turn_limit_stop_the_loop(agent):
    repeated = agent([READ, ("list", {}), ("read", '{"path":"a.py"}')] * 9)
    assert (repeated.returncode, repeated.events[-1]["reason"], len(repeated.bodies)) == (
        1,
        "repeated_calls",
        5,
    )
    endless = agent([("search", {"text": str(n)}) for n in range(99)], "--max-turns", 3)
    assert (endless.events[-1]["reason"], len(endless.bodies)) == ("turn_limit", 3)


@pytest.mark.parametrize("stated", [1500, None])
def test_a_full_context_is_compacted_around_the_task_whether_or_not_its_size_is_known(agent, folder, stated):
    for number in range(8):
        (folder / str(number)).write_text(f"{number} " * 300)
    done = agent([("read", {"path": str(number % 8)}) for number in range(9)], limit=1500, stated=stated)
    assert any("Compacted" in event.get("note", "") for event in done.events)
    assert all("The task." in body["messages"][1]["content"] for body in done.bodies)
    assert done.bodies[-1]["messages"][-1]["content"].startswith("0 0 0")
    assert "don't fit" in agent([], limit=10).stderr


def test_no_escape_code_reaches_the_terminal_and_the_ledger_adds_up(agent, folder):
    (folder / "b\x1b[2J").write_text("\x1b]0;title\x07\x9b31m\rover")
    done = agent(
        [("list", {}), ("read", '{"path": "b\\u001b[2J"}'), ("\x1b[1m", {}), "\x1b[31mRed"], plain=True
    )
    assert not set("\x1b\x07\x9b") & set(done.stdout + done.stderr)
    without = sum(len(json.dumps(body["messages"])) // 3 + 5 for body in done.bodies)
    assert f"Work: {without - 4 * 7} tokens with the cache, and {without} without." in done.stdout


def test_outlines_give_line_ranges():
    code = [
        "class A:",
        "    def f(",
        "        self,",
        "    ):",
        "        pass",
        "",
        "    x = 1",
        "",
        "def g():",
        "    pass",
    ]
    assert list(outline_of("a.py", code)) == ["1-7: class A:", "2-5:     def f(", "9-10: def g():"]
    text = ["# A", "```", "# code", "```", "## B", "b", "", "# C"]
    assert list(outline_of("a.md", text)) == ["1-6: # A", "5-6: ## B", "8-8: # C"]


@pytest.mark.slow
def test_on_the_real_server_the_second_call_computes_only_what_is_new(server):
    shop = Path(__file__).parents[2] / "docs/shop"
    done = tokenloom(
        "agent", "Read tax.py.", "--dir", shop, "--url", server.url, "--json", "--max-turns", 2, stdin=DEVNULL
    )
    first, second = (
        event for event in map(json.loads, done.stdout.splitlines()) if event["type"] == "turn_end"
    )
    # The call is reused up to the first word that the model spelled in other tokens than the tokenizer does.
    reused, computed = second["cached_tokens"] - first["prompt_tokens"], first["generated_tokens"] - 1
    assert computed / 2 < reused <= computed
    assert second["miss_reason"] == (None if reused == computed else "rerendered")


def test_a_file_that_changes_back_is_read_again_and_that_is_no_repeat(agent):
    writes = [("run", {"command": f"echo {text} > a.py"}) for text in ("A", "B", "'A'")]
    done = agent([step for write in writes for step in (write, READ)], "--allow", "run")
    sent = [message["content"] for message in done.bodies[-1]["messages"] if message["role"] == "tool"]
    assert (sent[1::2], done.returncode) == (["A", "B", "A"], 0)


def test_edit_takes_any_line_ends_and_search_shows_the_match_in_a_long_line(agent, folder):
    (folder / "a.py").write_bytes(b"w = 0\r\nx = 1\ny = 2\n")
    (folder / "wide").write_text("a" * 900 + "needle" + "b" * 900)
    assert "needle" in agent([EDIT, ("search", {"text": "Needle"})], "--allow", "edit").results[1]
    assert (folder / "a.py").read_bytes() == b"w = 0\r\nx = 3\nz = 2\n"


def test_a_terminated_agent_leaves_no_command_running(agent, folder):
    done = agent([("run", {"command": "sleep 600 & echo $! > pid; kill $PPID; wait"})], "--allow", "run")
    pid = int((folder / "pid").read_text())
    assert done.returncode == 143
    eventually(lambda: not any(p.pid == pid and p.status() != "zombie" for p in psutil.process_iter()))


def test_a_hook_that_hangs_vetoes_the_call_and_ends_with_all_its_children(agent, folder):
    # The second child has a process group of its own, and the third a session.
    hook = "".join(f"{how} sleep 600 & echo $! >> {folder}/pids; " for how in ("", "timeout 600", "setsid"))
    (result,) = agent([READ], "--hook", f"{hook} wait", "--run-seconds", 1).results
    assert "hook was stopped after 1 seconds" in result
    pids = set(map(int, (folder / "pids").read_text().split()))
    assert len(pids) == 3
    eventually(lambda: not any(p.pid in pids and p.status() != "zombie" for p in psutil.process_iter()))
