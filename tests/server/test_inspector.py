"""The inspector in Chromium against a real server, and its numbers against transformers."""

import re
import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving import GPT2, TEXT, serve, serve_here, tokenloom, user
from tokenloom.inspector import lens
from tokenloom.options import Options
from tokenloom.service.service import Service

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
SENTENCE = "The dog chased the ball because it was red, and then it ran far away over the hill " * 2 + "and"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def gpt2():
    with serve(
        GPT2, "--device", "cpu", "--api-key", "ann", "--api-key", "bob", "--kv-cache-tokens", 2048
    ) as running:
        running.http.headers["x-api-key"] = "ann"
        yield running


@pytest.fixture(scope="module")
@torch.no_grad()
def truth():
    model, ids = (
        AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager"),
        AutoTokenizer.from_pretrained(GPT2)(SENTENCE).input_ids,
    )
    return model, ids, model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)


@pytest.fixture(scope="module")
def browser():
    if not (
        path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    ):
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_view(browser):
    context, problems = (
        browser.new_context(
            viewport={"width": 380, "height": 800}, http_credentials={"username": "", "password": "ann"}
        ),
        [],
    )
    page = context.new_page()
    page.set_default_timeout(120_000)
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))

    def open_view(server, name):
        page.on(
            "request",
            lambda request: request.url.startswith((server.url, "data:")) or problems.append(request.url),
        )
        page.goto(f"{server.url}/#{name}")
        expect(view := page.locator(f"[data-view={name}]")).to_be_visible()
        return view

    open_view.problems = problems
    yield open_view
    assert not problems
    assert not page.locator("main img, main b").count()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    context.close()


def press(view, name):
    """By keyboard, and waits for what it starts."""
    view.get_by_role("button", name=name).first.press("Enter")
    expect(view).to_have_attribute("aria-busy", "false")


def test_chat_shows_hits_a_miss_and_the_context(open_view, server):
    view = open_view(server, "chat")
    press(view, "Send")
    for system, wanted in ((None, "No miss|rerendered"), (MARKUP, "Miss: system_prompt_changed at token")):
        if system:
            view.get_by_label("System prompt").fill(system)
        view.get_by_label("Message").fill(f"Say {MARKUP}")
        press(view, "Send")
        expect(view.locator(".card p.note").last).to_contain_text(re.compile(wanted))
    assert MARKUP in view.locator(".text").last.inner_text()
    assert "system" in view.locator(".text .cached").last.inner_text()
    expect(view.locator(".legend .tools")).to_have_text("tools 0")
    view.get_by_label("Offer a tool").check()
    view.get_by_label("Message").fill("Add 2 and 3.")
    press(view, "Send")
    expect(view.locator(".legend .tools")).to_have_text(re.compile(r"tools [1-9]\d+"))


def test_tokens_split_as_typed_and_have_neighbours(open_view, gpt2):
    view = open_view(gpt2, "tokens")
    press(view, "Find nearest")
    expect(view.locator(".bar").first).to_contain_text("·queen")
    view.get_by_label("Text").fill(f" cat{MARKUP}")
    expect(view.locator(".pieces button").first).to_have_text("·catid 379720 63 61 74")
    press(view, "·cat")
    expect(view.locator("[data-out=near]")).to_contain_text("·cats")


def test_next_token_shows_the_references_chances_and_takes_a_token(open_view, gpt2, truth):
    view, logits = open_view(gpt2, "next"), truth[2].logits[0, -1]
    view.get_by_label("Text").fill(SENTENCE)
    press(view, "Predict")

    def shown():
        return torch.tensor(
            view.locator("button.bar").evaluate_all("bars => bars.map(bar => +bar.dataset.chance)")
        )

    torch.testing.assert_close(shown(), logits.softmax(0).topk(12).values, atol=1e-3, rtol=0)
    for name, value in (("temperature", "0.5"), ("topK", "5"), ("topP", "0.9")):
        view.locator(f"[name={name}]").fill(value)
    kept = (logits.topk(5).values / 0.5).softmax(0)
    kept *= kept.cumsum(0) - kept < 0.9
    torch.testing.assert_close(shown(), torch.cat([kept / kept.sum(), torch.zeros(7)]), atol=1e-3, rtol=0)
    second = view.locator("button.bar").nth(1)
    piece = second.locator("span").first.inner_text().replace("·", " ")
    second.click()
    expect(view.locator(".text")).to_have_text(SENTENCE + piece)
    view.get_by_label("Text").fill(MARKUP)
    press(view, "Predict")


def test_attention_shows_the_references_weights_and_names_its_limit(open_view, gpt2, truth):
    view = open_view(gpt2, "attention")
    view.get_by_label("Text").fill(SENTENCE)
    view.get_by_label("Layer").select_option("7")
    view.get_by_role("button", name="·it").last.click()
    shown = view.locator(".weight").evaluate_all(
        "cells => cells.map(cell => +cell.style.getPropertyValue('--weight'))"
    )
    at = len(shown) // 12 - 1
    torch.testing.assert_close(
        torch.tensor(shown).view(12, -1), truth[2].attentions[7][0, :, at, : at + 1], atol=1e-3, rtol=0
    )
    view.get_by_label("Text").fill(MARKUP)
    press(view, "Look")
    view.get_by_label("Text").fill("word " * 200)
    press(view, "Look")
    expect(view.page.get_by_role("alert")).to_contain_text("1 to 128 tokens")
    assert "400" in open_view.problems.pop()


def test_the_cache_view_counts_work_and_maps_the_pool(open_view, gpt2):
    view = open_view(gpt2, "cache")
    press(view, "Time it")
    kept, without = (
        int(re.search(r"(\d+) tokens", text)[1])
        for text in view.locator("[data-out=race] h3").all_inner_texts()
    )
    assert without == sum(range(kept - 7, kept + 1))
    press(view, "Send four")
    expect(view.locator(".pool .c").nth(8)).to_be_visible()
    expect(view.locator(".batch").nth(8)).to_be_visible()


def test_speculation_shows_guesses_and_the_switch_gives_one_run_a_token(open_view, server):
    view, counts = open_view(server, "speculation"), []
    view.get_by_label("Message").fill(
        f"{MARKUP} one two three four five six seven eight nine. " * 3 + "Repeat that."
    )
    for on in (True, False):
        view.page.get_by_role("checkbox", name="Speculation").set_checked(on)
        press(view, "Run")
        counts.append([int(n) for n in re.findall(r"\d+", view.locator("h3").first.inner_text())])
        assert bool(view.locator(".bar").count()) == on
    assert counts[0][1] < counts[0][0] == counts[1][0] == counts[1][1]


def test_the_second_call_of_a_round_trip_finds_the_first_cached(open_view, server):
    view = open_view(server, "loops")
    view.get_by_label("Question").fill(f"What is 2 plus 3? {MARKUP}")
    for name in ("Start", "Next step", "Next step"):
        press(view, name)
    assert '"name": "add"' in view.locator(".text .cached").last.inner_text()
    assert "The tool returned" in view.locator(".text .computed").last.inner_text()


@torch.no_grad()
def test_each_layers_guess_is_the_references_and_looking_changes_no_reply(gpt2, truth):
    model, ids, result = truth
    asked = {"prompt": SENTENCE, "max_tokens": 8, "seed": 1, "logprobs": 2}
    before, found = gpt2.ok(TEXT, **asked), gpt2.ok("/inspect/next", tokens=ids)
    chances = [
        model.lm_head(model.transformer.ln_f(state[0, -1])).softmax(0).max().item()
        for state in result.hidden_states[1:-1]
    ]
    assert found["layer_chances"][:-1] == pytest.approx(chances, abs=1e-3)
    traced = gpt2.ok("/inspect/trace", prompt=SENTENCE, max_tokens=8, seed=1)
    assert [token["text"] for step in traced["steps"] for token in step["tokens"]] == before["choices"][0][
        "logprobs"
    ]["tokens"]
    assert gpt2.ok(TEXT, **asked)["choices"] == before["choices"]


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
    assert "| <|im_start|>user" in done.stdout, done.stderr
    tokens, runs = map(int, re.search(r"(\d+) tokens in (\d+) model runs", done.stdout).groups())
    accepted = sum(map(int, re.findall(r"(\d+) of \d+ accepted", done.stdout)))
    assert done.stdout.count("candidates") == runs == len(re.findall("Run .* into block", done.stdout))
    assert tokens - accepted in (runs, runs - 1)
