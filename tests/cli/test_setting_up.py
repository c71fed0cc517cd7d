"""The options of `serve` from each of their sources, `connect`, and the command line's habits."""

import json
import os
import pty
import select
import subprocess
import sys
import tomllib
from contextlib import closing
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from serving import CHAT, TEXT, TOKENLOOM, serve_here, user
from tokenloom import LLM, LoadError
from tokenloom.cli import program
from tokenloom.cli.serve import list_models
from tokenloom.options import DEFAULT_MODEL, Listed, Options
from tokenloom.service import stocking

TEMPLATE = "{% for message in messages %}[{{ message.content }}]{% endfor %}\n"


def run(*arguments, **environment):
    return CliRunner().invoke(program(), list(map(str, arguments)), env=environment, catch_exceptions=False)


@pytest.fixture
def listed(monkeypatch, tmp_path):
    """The models that `serve` would load, given a config file's text and the rest of its command line."""

    class StoppedError(Exception):
        pass

    def stop(listed):
        raise StoppedError(listed)

    def serve(config, *arguments, **environment):
        (file := tmp_path / "serve.toml").write_bytes(
            config if isinstance(config, bytes) else config.encode()
        )
        with pytest.raises(StoppedError) as stopped:
            run("serve", "--config", file, *arguments, **environment)
        return stopped.value.args[0]

    monkeypatch.setattr(
        sys.modules["tokenloom.cli.serve"], "list_models", lambda *given: stop(list_models(*given))
    )
    return serve


def test_models_come_from_the_command_line_then_the_environment_then_the_file(listed):
    def names(*given, **environment):
        return [each.given for each in listed(*given, **environment)]

    assert names("") == [DEFAULT_MODEL]
    assert names('model = "o/a"') == ["o/a"]
    assert names('models = ["o/a", "o/b"]') == ["o/a", "o/b"]
    assert names('model = "o/a"', TOKENLOOM_MODEL="my models/b") == ["my models/b"]
    assert names('model = "o/a"', "o/c", "--model", "o/d", "o/c", TOKENLOOM_MODEL="o/b") == ["o/c", "o/d"]


def test_a_models_table_holds_however_its_name_is_typed(listed, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path)
    config = '[models.mine]\ntop-k = 1\n[models."o/B"]\ntop-k = 2'
    assert [each.defaults["top_k"] for each in listed(config, "./mine/", "O/b")] == [1, 2]


def test_a_no_break_space_is_a_space_except_in_a_string(listed):
    (model,) = listed('top-k\xa0=\xa05\n\xa0\xa0model =\xa0"my\xa0models/a"')
    assert (model.given, model.defaults) == ("my\xa0models/a", {"top_k": 5})


def test_a_models_own_table_wins_over_the_file_and_loses_to_the_command_line(listed, tmp_path):
    (tmp_path / "mine").mkdir()
    config = """\ufeffmax-context = 100\r\ntop_k = "5"\r\nprefix-cache = false\r\napi-key = "k"
        temperature = 1
        [models.mine]
        [models."o/b"]
        max_context = 200
        top-k = 7
        quantize = "int4"
        temperature = 0.5
        chat-template = "b.jinja"
    """
    mine, b = listed(config, "--temperature", 0, TOKENLOOM_QUANTIZE="int8")
    assert (mine.given, mine.defaults) == (str(tmp_path / "mine"), {"temperature": 0, "top_k": 5})
    assert (mine.options.max_context, mine.options.prefix_cache) == (100, False)
    assert b.defaults == {"temperature": 0, "top_k": 7}
    assert (b.options.max_context, b.options.quantize) == (200, "int8")
    assert b.options.chat_template == str(tmp_path / "b.jinja")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("max-contxt = 5", "'max-contxt' is not an option. Did you mean max-context?"),
        ('[models.a]\nquantise = "int8"', "'quantise' for a is not an option. Did you mean quantize?"),
        ("[models.a]\nport = 1", "port can't be set for a alone"),
        ("no-prefix-cache = true", "Write prefix-cache = false"),
        ("[tokenloom]\nport = 1", "Options go at the top"),
        ("top-k = 1\ntop_k = 2", "set twice"),
        ("port = 70000", "port is wrong"),
        ("threads = 1.5", "threads is wrong"),
        ("draft = false", "not true or false"),
        ("host = [1, 2]", "takes one value"),
        ("[models.Qwen2.5]", "Qwen2 must have its whole name in quotes"),
        ("[models.a/b]", 'tables like [models."owner/name"]'),
        ("[models.a]\ntop-p = 7", "for a: top_p"),
        ('model = ""', "name is empty"),
        ("models = 3", "a list of names"),
        ("host = 0.0.0.0", "line 1"),
        ("port = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(listed, config, words):
    with pytest.raises(LoadError, match=r"serve\.toml") as refusal:
        listed(config)
    assert words in str(refusal.value)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "mine.jinja").write_text(
        TEMPLATE, "utf-8-sig", newline="\r\n"
    )
    first = Listed(
        str(tiny("llama")), Options(device="cpu", chat_template=str(template), max_context=250), {}
    )
    defaults = {"max_tokens": 20, "temperature": 0, "presence_penalty": 2}
    listed = [
        first._replace(defaults=defaults),
        Listed(str(tiny("gpt2")), Options(device="cpu", max_context=100), {}),
    ]
    with closing(stocking.stock_shelf(listed, None).load_first()) as shelf, serve_here(shelf) as server:
        server.shelf, server.names = shelf, [model.name for model in shelf.models]
        yield server


def test_the_servers_defaults_fill_only_what_a_request_leaves_out(server):
    def reply(**fields):
        return server.ok(TEXT, prompt="Hi", ignore_eos=True, logprobs=0, **fields)["choices"][0]["logprobs"][
            "tokens"
        ]

    assert reply() == reply(temperature=None) == reply(max_tokens=20, temperature=0, presence_penalty=2)
    assert reply() != reply(temperature=2, seed=0) and reply() != reply(presence_penalty=-2)
    assert [len(reply(**cap)) for cap in ({}, {"n_predict": 30}, {"model": server.names[1]})] == [20, 30, 16]
    assert server.ok(CHAT, messages=user("Hi"), ignore_eos=True)["usage"]["completion_tokens"] == 20
    for path in ("/v1/responses", "/v1/messages"):
        assert (
            server.ok(path, input="Hi", messages=user("Hi"), ignore_eos=True)["usage"]["output_tokens"] == 20
        )


def test_a_chat_template_takes_the_place_of_the_models_own(server):
    tokens = server.ok("/tokenize", messages=user("Hi"))["tokens"]
    assert server.ok("/detokenize", tokens=tokens)["prompt"] == "[Hi]"


@pytest.mark.parametrize(
    ("text", "words"), [(None, "can't be read"), ("chatml", "never uses"), ("\n{% if messages %}", "line 2")]
)
def test_a_wrong_chat_template_is_named(tiny, tmp_path, text, words):
    if text:
        (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(LoadError, match=rf"--chat-template .*t\.jinja .*{words}"):
        LLM(tiny("llama"), chat_template=tmp_path / "t.jinja")


@pytest.mark.parametrize(
    ("agent", "context_in"),
    [
        ("codex", lambda settings, name: settings["model_context_window"]),
        (
            "opencode",
            lambda settings, name: settings["provider"]["tokenloom"]["models"][name]["limit"]["context"],
        ),
        ("qwen", lambda settings, name: settings["model"]["generationConfig"]["contextWindowSize"]),
        ("pi", lambda settings, name: settings["providers"]["tokenloom"]["models"][0]["contextWindow"]),
        ("claude", lambda settings, name: int(settings["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])),
    ],
)
def test_connect_prints_a_whole_file_with_the_real_context_and_no_key(server, agent, context_in):
    parse = tomllib.loads if agent == "codex" else json.loads
    for flags, name, context in (
        ([], server.names[0], 250),
        (["--model", server.names[1]], server.names[1], 100),
    ):
        done = run("connect", agent, "--url", server.url, "--api-key", "hunter2", *flags)
        assert context_in(parse(done.stdout), name) == context
        assert name in done.stdout and server.url in done.stdout and "hunter2" not in done.output


def test_help_names_every_option_in_full_with_the_common_ones_first():
    text = run("serve", "-h").stdout
    assert text == run("serve", "--help").stdout and len(text.splitlines()) < 100
    for name in Options.__dataclass_fields__:
        assert any(f"--{start}{name.replace('_', '-')} " in text for start in ("", "no-"))
    assert text.index("--port") < text.index("--quantize") < text.index("--api-key") < text.index("--exact")
    assert run("--version").stdout == f"tokenloom {version('tokenloom')}\n"


@pytest.mark.slow
def test_chat_at_a_terminal_edits_lines_recalls_them_and_takes_a_paste_as_one_message(
    server, tmp_path, monkeypatch
):
    asked, service = [], server.shelf.loaded[server.shelf.models[0]]
    build = type(service.jobs).build

    def noting(jobs, spec, key):
        asked.append((jobs.model, spec.prompts[0].messages[-1].text))
        return build(jobs, spec, key)

    monkeypatch.setattr(type(service.jobs), "build", noting)
    long = "\r".join(["x" * 31] * 40)  # a line ends where a read of 1,024 bytes does
    ours, theirs = pty.openpty()
    line = [*TOKENLOOM, "chat", server.names[1], "--url", server.url, "--max-tokens", "1"]
    environment = os.environ | {
        "XDG_STATE_HOME": str(tmp_path),
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }

    def wait_for(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1)

    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            for keys in (
                "no\x03ac\x1b[Db\r",
                "\x1b[200~d\re\x1b[201~\r",
                f"{long}\r",
                "f\rg\r",
                "\x1b[A",
                "/bye\r",
            ):
                wait_for(b"\x1b[?2004h")  # at each prompt, it asks the terminal to mark pastes
                os.write(ours, keys.encode())
                if not keys.endswith("\r"):
                    wait_for(b"g")
                    os.write(ours, b"\r")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert asked == [
        (server.names[1], text) for text in ("abc", "d\ne", long.replace("\r", "\n"), "f\ng", "f\ng")
    ]
    assert (tmp_path / "tokenloom/chat_history").stat().st_mode & 0o077 == 0


def test_the_part_of_pytorch_that_a_start_puts_off_comes_when_it_is_asked_for():
    program = """
import sys
from tokenloom.cli.starting import starting
from tokenloom.options import Options
with starting(Options()):
    import torch
print("torch._refs" in sys.modules)
from torch._meta_registrations import activate_meta
print("torch._refs" in sys.modules)
"""
    done = subprocess.run([TOKENLOOM[0], "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "True"]


def test_a_start_on_a_gpu_can_make_the_random_numbers_that_its_checks_need():
    program = """
from tokenloom.cli.starting import starting
from tokenloom.options import Options
with starting(Options()):
    import torch
    from tokenloom.devices import choice
    choice.nvidia.problem = lambda triton: None
    print(choice.choose_device(Options()), torch.Generator().manual_seed(5).initial_seed())
"""
    done = subprocess.run([TOKENLOOM[0], "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["cuda", "5"], done.stderr
