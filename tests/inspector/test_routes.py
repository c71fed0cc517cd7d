"""The figures behind the views, for every family, against transformers."""

import re
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest
import torch
from safetensors.torch import load_file

from driving import random_tokens
from serving import TEXT, eventually, serve_here, tokenloom, user
from tiny_models import TINY, reference_model
from tokenloom.core.roofline import Roofline
from tokenloom.inspector import lens
from tokenloom.options import Options
from tokenloom.protocols.lane import Lane
from tokenloom.service.service import Service

pytestmark = pytest.mark.slow

IDS = random_tokens(40, seed=1)
FAMILIES = {tiny.model_type.removesuffix("_text"): name for name, tiny in TINY.items()}


@torch.no_grad()
@pytest.mark.parametrize("name", FAMILIES.values())
def test_every_family_shows_the_references_attention_experts_and_logits(tiny, serve_model, name):
    server, reference, routed = serve_model(tiny(name)), reference_model(tiny(name)), []

    def note_scores(module, given, result):
        count = next(layer["experts"]["count"] for layer in shapes if layer["experts"])
        outputs = result if isinstance(result, tuple) else (result,)
        routed.append(next(each for each in outputs if each.is_floating_point() and each.shape[-1] == count))

    shapes = server.http.get("/inspect/model").json()["layer_shapes"]
    for path, module in reference.named_modules():
        if path.endswith((".router", "mlp.gate")):
            module.register_forward_hook(note_scores)
    truth = reference(torch.tensor([IDS]), output_attentions=True)

    heads = [server.ok("/inspect/attention", tokens=IDS, layer=at)["heads"] for at in range(len(shapes))]
    assert list(map(bool, heads)) == [bool(layer["attention"]) for layer in shapes]
    for ours, theirs in zip(filter(None, heads), truth.attentions, strict=True):
        torch.testing.assert_close(torch.tensor(ours), theirs[0], atol=2e-3, rtol=0)

    layers = server.ok("/inspect/experts", tokens=IDS)["layers"]
    assert [each["layer"] for each in layers] == [at for at, layer in enumerate(shapes) if layer["experts"]]
    for ours, scores in zip(layers, routed, strict=True):
        chosen = shapes[ours["layer"]]["experts"]["chosen"]
        assert ours["experts"] == scores.view(len(IDS), -1).topk(chosen).indices.tolist()

    ranked = truth.logits[0, -1].sort(descending=True).values
    logits = torch.tensor(server.ok("/inspect/next", tokens=IDS)["logits"])
    torch.testing.assert_close(logits, ranked - ranked[0], atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    "name, quantize", [("granitemoe", "int4"), ("qwen3_5_moe", "int4"), ("gpt-oss-mxfp4", "none")]
)
def test_a_rows_codes_and_scales_make_the_weights_that_the_engine_has(tiny, serve_model, name, quantize):
    server = serve_model(tiny(name), quantize=quantize)
    matrices = server.http.get("/inspect/matrices").json()["matrices"]
    assert any(matrix["name"] == "experts_down" for matrix in matrices) == (name != "granitemoe")
    for index, matrix in enumerate(matrices):
        row = server.ok("/inspect/weights", matrix=index, row=matrix["rows"] - 1)
        assert (row["original"] is None) == (quantize == "none")
        assert len(row["forms"][-1]["levels"]) == 16
        for form in row["forms"]:
            levels = torch.tensor(form["levels"])[form["codes"]].view(len(form["scales"]), -1)
            made = (levels * torch.tensor(form["scales"])[:, None]).flatten()
            torch.testing.assert_close(torch.tensor(form["values"]), made)
    assert "rows 0 to" in server.refusal("/inspect/weights", matrix=0, row=10**6)["message"]


def test_a_row_before_rounding_is_the_files_until_that_changes(tiny, serve_model):
    folder = tiny("llama", rms_norm_eps=2e-5)  # a folder of its own, since it is touched
    server = serve_model(folder, quantize="int4")
    matrices = server.http.get("/inspect/matrices").json()["matrices"]
    index = next(at for at, each in enumerate(matrices) if (each["layer"], each["name"]) == (1, "out"))
    stored = load_file(folder / "model.safetensors")["model.layers.1.self_attn.o_proj.weight"]
    assert server.ok("/inspect/weights", matrix=index, row=7)["original"] == stored[7].tolist()
    (folder / "model.safetensors").touch()
    assert "files have changed" in server.refusal("/inspect/weights", matrix=index, row=7)["message"]


def test_a_steps_work_is_what_pytorch_counts_and_what_the_weights_take(tiny, serve_model):
    from torch.utils.flop_counter import FlopCounterMode

    server, reference = serve_model(tiny("llama"), speculate="2"), reference_model(tiny("llama"))
    steps = server.ok("/inspect/roofline")["steps"]
    with torch.no_grad():
        past = reference(torch.tensor([IDS[:30]])).past_key_values
        with FlopCounterMode(display=False) as counter:
            reference(torch.tensor([[5]]), past_key_values=past)
    last = [step for step in steps if step["kind"] == "decode"][-1]  # it is for the 31st token too
    assert last["flop"] == pytest.approx(counter.get_total_flops(), rel=0.001)
    weights = sum(each.nbytes for each in reference.parameters() if each.ndim == 2)
    assert last["bytes"] == weights + sum(layer.keys.nbytes + layer.values.nbytes for layer in past.layers)
    assert {(step["kind"], step["tokens"]) for step in steps} >= {("guess", 3), ("batch", 4), ("prefill", 96)}
    assert server.service.view.counts().cached_blocks == 0


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-small"])
def test_a_small_pool_with_no_guessing_has_a_roofline_too(tiny, serve_model, name):
    measured = serve_model(tiny(name), speculate="off", kv_cache_tokens=1024).ok("/inspect/roofline")
    assert {step["kind"] for step in measured["steps"]} == {"decode", "batch", "prefill"}
    assert "No step had guesses" in measured["cautions"][0]


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "gemma4-small"])
def test_evictions_are_reported_only_once_the_pool_is_full_and_only_to_their_owner(tiny, serve_model, name):
    server = serve_model(tiny(name), kv_cache_tokens=1024)
    server.ok(TEXT, prompt=IDS * 2, max_tokens=1, cache_salt="first")
    before = server.http.get("/inspect/pool?cache_salt=first").json()
    assert before["evictions"] == []
    for seed in range(40):
        server.ok(TEXT, prompt=random_tokens(200, seed + 2), max_tokens=1, cache_salt="second")
    after = server.http.get("/inspect/pool?cache_salt=first").json()
    evicted = sorted(page for each in after["evictions"] for page in each["pages"])
    assert evicted == [page for page, state in enumerate(before["blocks"]) if state == "c"] != []
    assert server.http.get("/inspect/pool").json()["evictions"] == []


def test_a_request_keeps_its_number_however_many_steps_have_gone_before(tiny, serve_model):
    server, numbers = serve_model(tiny("llama")), []
    for _ in range(7):  # far more steps than are remembered
        server.http.get("/inspect/pool")
        server.ok(TEXT, prompt="a", max_tokens=240, ignore_eos=True, speculate=False)
        server.ok(TEXT, prompt="b", max_tokens=1, cache_salt="another scope")
        numbers.append(server.http.get("/inspect/pool").json()["batches"][-1][0]["request"])
    assert numbers == [1, 2, 3, 4, 5, 6, 7]


def test_a_look_that_was_cancelled_while_it_waited_is_never_made(tiny, serve_model, monkeypatch):
    server, released, looked = serve_model(tiny("llama")), Event(), []

    def held(decoder, tokens, look=lens.look):
        looked.append(tokens)
        released.wait()
        return look(decoder, tokens)

    monkeypatch.setattr(lens, "look", held)
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(server.ok, "/inspect/next", tokens=[5])
            eventually(lambda: looked)
            with pytest.raises(httpx.ReadTimeout):
                server.http.post("/inspect/next", json={"tokens": [6]}, timeout=0.5)
            server.http.get("/health")
        finally:
            released.set()
    server.ok("/inspect/next", tokens=[7])
    assert looked == [[5], [7]]


def test_the_trace_route_answers_under_its_first_name_too(gpt2):
    new, old = (
        gpt2.ok(f"/inspect/{name}", prompt="Sea", max_tokens=3, seed=1) for name in ("trace", "story")
    )
    assert (old["choices"], len(old["steps"])) == (new["choices"], 3)


def test_another_key_sees_none_of_the_blocks_or_batches(gpt2):
    gpt2.http.get("/inspect/pool")
    gpt2.ok("/inspect/trace", messages=user("Hello"), max_tokens=3)
    own, other = (gpt2.http.get("/inspect/pool", headers={"x-api-key": key}).json() for key in ("ann", "bob"))
    assert ("c" in own["blocks"], bool(own["batches"])) == (True, True)
    assert (set(other["blocks"]), other["batches"]) == ({"f"}, [])


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_the_lens_reads_packed_weights_with_rotary_positions_and_windows(tiny, quantize):
    service, ids = (
        Service(tiny("qwen3-yarn"), Options(device="cpu", quantize=quantize, dtype="bf16")),
        list(range(3, 70)),
    )
    with serve_here(service) as server:
        (top,) = server.ok("/inspect/trace", prompt=service.prompts.tokenizer.decode(ids), max_tokens=1)[
            "steps"
        ]
    seen = lens.look(
        service.view.decoder, service.prompts.build(service.prompts.tokenizer.decode(ids)).tokens
    )
    service.close()
    for candidate in top["candidates"]:
        assert seen.logits[-1].log_softmax(0)[candidate["id"]] == pytest.approx(candidate["logprob"], abs=0.2)


def test_the_trace_command_lists_every_step(server):
    done = tokenloom("trace", "Repeat: red green blue red green blue red green \x1b[2J", "--url", server.url)
    assert "\x1b" not in done.stdout
    assert "because it is a new prompt" in done.stdout
    assert "| <|im_start|>user" in done.stdout, done.stderr
    tokens, runs = map(int, re.search(r"(\d+) tokens in (\d+) model runs", done.stdout).groups())
    accepted = sum(map(int, re.findall(r"(\d+) of \d+ accepted", done.stdout)))
    assert done.stdout.count("candidates") == runs == len(re.findall("Run .* into block", done.stdout))
    assert tokens - accepted in (runs, runs - 1)


def test_a_class_shares_one_roofline_and_can_look_while_it_is_measured(tiny, serve_model, monkeypatch):
    server, released, waiting, measured = serve_model(tiny("llama")), Event(), [], []

    def held():
        measured.append(released.wait())
        return Roofline("cpu", 1, 2, [], [])

    monkeypatch.setattr(server.service, "measure_roofline", held)
    monkeypatch.setattr(Lane, "run", lambda *work, run=Lane.run: waiting.append(work) or run(*work))
    with ThreadPoolExecutor() as pool:
        try:
            asked = [pool.submit(server.ok, "/inspect/roofline") for _ in range(3)]
            eventually(lambda: len(waiting) == 3)
            server.ok("/inspect/next", tokens=[5])
        finally:
            released.set()
        assert [each.result()["flop_a_second"] for each in asked] == [2, 2, 2]
    server.ok("/inspect/roofline")
    assert len(measured) == 2
