"""Three tiny models, of which any two fit together."""

import json
import shutil
import threading
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest

from driving import engine_of
from serving import CHAT, TEXT, eventually, serve, serve_here, together, user
from tiny_models import save_tiny
from tokenloom import LLM, LoadError, SamplingParams
from tokenloom.options import Listed, Options
from tokenloom.service.stocking import stock_shelf

ASK = {"prompt": "The cat", "max_tokens": 12, "temperature": 0, "ignore_eos": True}
OPTIONS = Options(device="cpu", kv_cache_tokens=4096)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    kinds = {"a": "llama", "b": "gpt2", "c": "qwen3-yarn"}
    return {name: save_tiny(kind, root / name) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def alone(folders):
    def text(folder):
        with LLM(folder, device="cpu") as llm:
            return llm.generate("The cat", SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)).text

    texts = {name: text(folder) for name, folder in folders.items()}
    assert len(set(texts.values())) == 3
    return texts


@contextmanager
def serving(folders, fit, options=OPTIONS):
    with closing(
        stock_shelf([Listed(str(each), options, {}) for each in folders], None).load_first()
    ) as shelf:
        for model in shelf.models:
            model.need = 1
        shelf._room = lambda: fit
        with serve_here(shelf) as server:
            server.shelf = shelf
            yield server


def loaded(server):
    return "".join(card["id"] for card in server.http.get("/v1/models").json()["data"] if card["loaded"])


def text_of(server, model):
    return server.ok(TEXT, model=model, **ASK)["choices"][0]["text"]


def test_a_name_picks_its_model_and_the_longest_idle_makes_room(folders, alone):
    with serving(folders.values(), fit=2) as server:
        listed = server.http.get("/v1/models").json()["data"]
        assert loaded(server) == "a"
        for name, after in [("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc")]:
            assert (text_of(server, name), loaded(server)) == (alone[name], after)
        assert [server.ok("/tokenize", model=card["id"], prompt="x")["max_model_len"] for card in listed] == [
            card["max_model_len"] for card in listed
        ]
        for name, meant in [("gpt-4o", "a"), (None, "a"), (" B ", "b"), (str(folders["c"]), "c")]:
            assert server.ok(TEXT, model=name, **ASK)["model"] == meant
        assert server.metric("model_loaded") == 2


def test_every_route_goes_to_the_model_that_is_named(folders):
    with serving([folders["a"], folders["b"]], fit=1) as server:
        hello = {"model": "b", "messages": user("Hi"), "max_tokens": 1}
        for path in (CHAT, "/v1/messages", "/inspect/trace"):
            assert server.ok(path, **hello)["model"] == "b"
        kept = server.ok("/v1/responses", model="b", input="Hi", max_output_tokens=1)
        assert (
            server.ok(
                "/v1/responses", model="a", input="So", previous_response_id=kept["id"], max_output_tokens=1
            )["model"]
            == "a"
        )
        assert server.http.get("/inspect/pool?model=b").json()["blocks"] == ""
        assert loaded(server) == "a"
        assert server.http.get("/inspect/model?model=b").json()["name"] == "b"


def hold_steps(server):
    """The first model computes nothing until the event is set."""
    engine, released = engine_of(server.shelf.loaded[server.shelf.models[0]]), threading.Event()
    step = engine.step
    engine.step = lambda send: released.wait() and step(send)
    return released


def counts(server):
    """Of running and of waiting requests, for each model."""
    return [(len(spot.running), len(spot.waiting)) for spot in server.shelf._spots.values()]


def test_a_running_request_keeps_its_model_and_later_ones_wait_their_turn(folders, alone):
    with serving([folders["a"], folders["b"]], fit=1) as server:
        released, order = hold_steps(server), []

        def ask(name, once):
            eventually(once)
            assert text_of(server, name) == alone[name]
            order.append(name)

        def release():
            try:
                eventually(lambda: counts(server) == [(1, 1), (0, 1)])
                assert (loaded(server), order) == ("a", [])
            finally:
                released.set()

        together(
            lambda: ask("a", lambda: True),
            lambda: ask("b", lambda: counts(server) == [(1, 0), (0, 0)]),
            lambda: ask("a", lambda: not server.shelf.is_ready(server.shelf.models[0])),
            release,
        )
        assert order == ["a", "b", "a"]


def test_nothing_is_unloaded_for_a_client_that_has_hung_up(folders, alone):
    with serving([folders["a"], folders["b"]], fit=1) as server:
        released, before = hold_steps(server), server.shelf.loaded

        def give_up():
            try:
                eventually(lambda: counts(server) == [(1, 0), (0, 0)])
                with pytest.raises(httpx.ReadTimeout):
                    server.http.post(TEXT, json=ASK | {"model": "b"}, timeout=0.5)
                eventually(lambda: server.shelf.is_ready(server.shelf.models[0]))
            finally:
                released.set()

        assert together(lambda: text_of(server, "a"), give_up)[0] == alone["a"]
        assert server.shelf.loaded == before
        assert text_of(server, "b") == alone["b"]


def test_neither_counting_tokens_nor_a_malformed_request_loads_a_model(folders):
    with serving([folders["a"], folders["b"]], fit=1) as server:
        hello = {"model": "b", "messages": user("Hi")}
        counted = [
            server.ok("/tokenize", **hello)["count"],
            server.ok("/v1/messages/count_tokens", **hello)["input_tokens"],
            server.ok("/v1/responses/input_tokens", model="b", input="Hi")["input_tokens"],
        ]
        assert server.post(CHAT, model="b", messages=5).status_code == 400
        assert loaded(server) == "a"
        assert counted == [server.ok(CHAT, **hello, max_tokens=1)["usage"]["prompt_tokens"]] * 3


def test_a_name_needs_no_owner(folders):
    with serving([folders["a"], folders["b"]], fit=1) as server:
        server.shelf.models[1].name = "Owner/Second"
        assert server.shelf.find("second") is server.shelf.models[1]


def test_a_model_that_fails_to_load_fails_only_its_own_requests(folders, alone, tmp_path):
    weights = shutil.copytree(folders["b"], tmp_path / "b") / "model.safetensors"
    with serving([folders["a"], weights.parent], fit=1) as server:
        weights.rename(tmp_path / "away")
        response = server.post(TEXT, model="b", **ASK)
        assert response.status_code == 503 and "model.safetensors" in response.text
        assert [server.http.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
        assert (loaded(server), text_of(server, "a")) == ("a", alone["a"])
        shutil.rmtree(weights.parent)
        shutil.copytree(folders["c"], weights.parent)  # and what is there by then is what gets loaded
        assert text_of(server, "b") == alone["c"]


def test_counts_go_on_rising_when_a_model_is_unloaded(folders):
    with serving([folders["a"], folders["b"]], fit=1, options=Options(device="cpu", speculate="4")) as server:
        server.ok(TEXT, **ASK | {"prompt": "a b a b a b a b", "max_tokens": 64})
        drafted = server.metric("speculation_drafted_tokens_total")
        server.ok(TEXT, model="b", prompt="x", max_tokens=1)
        assert server.metric("speculation_drafted_tokens_total") == drafted > 0


@pytest.mark.parametrize("fit", [1, 2])
def test_models_share_one_cache_folder_and_an_erasure_reaches_them_all(folders, tmp_path, fit):
    def cached(name):
        return server.ok(TEXT, model=name, prompt=[5] * 100, max_tokens=1)["prefix_cache"]["cached_tokens"]

    options = Options(device="cpu", cache_dir=str(tmp_path))
    with serving([folders["a"], folders["b"]], fit, options) as server:
        assert [cached(name) for name in "ab"] == [0, 0]
    with serving([folders["a"], folders["b"]], fit, options) as server:
        assert [cached(name) for name in "abab"] == [99] * 4
        assert server.http.delete("/v1/cache").json()["disk_blocks"] >= 6
        assert [cached(name) for name in "ab"] == [0, 0]


def test_a_mistake_in_any_model_shows_at_the_start(folders, tiny, tmp_path):
    with pytest.raises(LoadError, match="no folder"), serving([folders["a"], tmp_path / "typo"], 1):
        pass
    too_long = Options(device="cpu", max_context=300)
    with (
        pytest.raises(LoadError, match=r"^a: --max-context"),
        serving([tiny("llama", max_position_embeddings=512), folders["a"]], 1, too_long),
    ):
        pass


def test_folders_of_one_name_go_by_their_paths(folders, alone, tmp_path):
    twin = shutil.copytree(folders["b"], tmp_path / "a")
    with serving([folders["a"], twin], fit=2) as server:
        assert text_of(server, str(twin)) == alone["b"]


@pytest.mark.slow
def test_twenty_switches_leave_memory_flat_and_replies_exact(tiny):
    """Each has 100 MB of weights, and the server may take 150."""
    wide = {"vocab_size": 25_000, "hidden_size": 1024, "head_dim": 32, "num_hidden_layers": 1}
    first, second = (tiny("llama", **wide, tie_word_embeddings=True, intermediate_size=n) for n in (64, 128))
    with serve(first, second, "--device", "cpu", "--max-memory", "150MB", "--kv-cache-tokens", 512) as server:
        process, names, sizes = psutil.Process(server.process.pid), [first.name, second.name], []

        def reply(name):
            return json.dumps(server.ok(TEXT, model=name, logprobs=0, **ASK)["choices"])

        wanted = list(map(reply, names))
        for _ in range(10):
            assert together(lambda: reply(names[0]), lambda: reply(names[1])) == wanted
            assert reply(names[0]) == wanted[0]
            sizes.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
        assert server.log.count("Unloaded") >= 20
    (memory, threads, files), (last_memory, last_threads, last_files) = sizes[1], sizes[-1]
    assert last_memory - memory < 20e6 and last_threads - threads < 4 and last_files - files < 4
