"""The views that every model has, in Chromium against a real server, and against transformers."""

import re
from decimal import Decimal

import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM, AutoTokenizer

from browsing import MARKUP, guessed_reply, idle, press, texts
from serving import CHAT, GPT2, SMOL, TEXT, serve, user

pytestmark = pytest.mark.slow

SENTENCE = "The dog chased the ball because it was red, and then it ran far away over the hill " * 2 + "and"


@pytest.fixture(scope="module")
@torch.no_grad()
def truth():
    model, ids = (
        AutoModelForCausalLM.from_pretrained(GPT2, attn_implementation="eager"),
        AutoTokenizer.from_pretrained(GPT2)(SENTENCE).input_ids,
    )
    return model, ids, model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)


def test_tokens_split_as_typed_and_have_neighbours(tab, gpt2):
    view = tab.open(gpt2, "tokens")
    press(view, "Find nearest")
    expect(view.locator(".bar").first).to_contain_text("·queen")
    view.get_by_label("Text").fill(f" cat{MARKUP}")
    expect(view.locator(".pieces button").first).to_have_text("·catid 379720 63 61 74")
    idle(view)
    press(view, "·cat")
    expect(view.locator("[data-out=near]")).to_contain_text("·cats")


def test_next_token_shows_the_references_chances_and_takes_a_token(tab, gpt2, truth):
    view, logits = tab.open(gpt2, "next"), truth[2].logits[0, -1]
    view.get_by_label("Text").fill(SENTENCE)
    press(view, "Predict")

    def shown():
        return torch.tensor(
            view.locator("button.bar").evaluate_all("bars => bars.map(bar => +bar.dataset.chance)")
        )

    torch.testing.assert_close(shown(), logits.softmax(0).topk(12).values, atol=1e-3, rtol=0)
    for name, value in (("Temperature", "0.5"), ("Top-k", "5"), ("Top-p", "0.9")):
        view.get_by_role("slider", name=name, exact=True).fill(value)
    expect(view.locator("button.bar").last).to_be_disabled()
    kept = (logits.topk(5).values / 0.5).softmax(0)
    kept *= kept.cumsum(0) - kept < 0.9
    torch.testing.assert_close(shown(), torch.cat([kept / kept.sum(), torch.zeros(7)]), atol=1e-3, rtol=0)
    second = view.locator("button.bar").nth(1)
    piece = second.locator("bdi").inner_text().replace("·", " ")
    second.click()
    expect(view.get_by_label("Text")).to_have_value(SENTENCE + piece)
    view.get_by_label("Text").fill(MARKUP)
    press(view, "Predict")


def test_attention_shows_the_references_weights_and_names_its_limit(tab, gpt2, truth):
    view = tab.open(gpt2, "attention")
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
    assert not {"0%", "0.0%", "0.00%"} & set(texts(view, ".weight small"))
    view.get_by_label("Text").fill(MARKUP)
    press(view, "Look")
    view.get_by_label("Text").fill("word " * 200)
    press(view, "Look")
    expect(tab.alert).to_have_text(
        "The text has 201 tokens, and this view takes 1 to 128 tokens. Shorten it."
    )


def test_the_cache_view_counts_work_and_maps_the_pool(tab, gpt2):
    view = tab.open(gpt2, "cache")
    press(view, "Time it")
    kept, without = (
        int(re.search(r"(\d+) tokens", text)[1])
        for text in view.locator("[data-out=race] h3").all_inner_texts()
    )
    assert without == sum(range(kept - 7, kept + 1))
    assert texts(view, "[data-out=race] th")[:3] == ["New token", "Tokens computed", "ms"]
    expect(view.locator("[data-out=race]")).to_contain_text("The lighthouse keeper")
    press(view, "Send four")
    expect(view.locator(".pool .c").nth(8)).to_be_visible()
    expect(view.locator(".batch").nth(8)).to_be_visible()


def test_speculation_shows_guesses_and_the_switch_gives_one_run_a_token(tab, server):
    view, counts = tab.open(server, "speculation"), []
    view.get_by_label("Message").fill(
        f"{MARKUP} one two three four five six seven eight nine. " * 3 + "Repeat that."
    )
    for on in (True, False):
        view.page.get_by_role("checkbox", name="Speculation").set_checked(on)
        press(view, "Run")
        counts.append([int(n) for n in re.findall(r"\d+", view.locator("h3").first.inner_text())])
        assert bool(view.locator(".bar").count()) == on
    assert counts[0][1] < counts[0][0] == counts[1][0] == counts[1][1]


def test_the_second_call_of_a_round_trip_finds_the_first_cached(tab, server):
    view = tab.open(server, "loops")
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


def test_a_draft_models_guesses_are_shown_in_the_servers_own_text(tab):
    question = "Repeat this: Łódź, Dvořák ✓"
    with serve(SMOL, "--draft", SMOL, "--speculate", 3) as server:
        view = tab.open(server, "speculation")
        view.get_by_label("Message").fill(question)
        press(view, "Run")
        (choice,) = server.ok(CHAT, messages=user(question), temperature=0, max_tokens=96)["choices"]
    assert "Łódź" in guessed_reply(view) == choice["message"]["content"]
    assert "Accepted, by position: the draft model" in texts(view, "h3")


def test_the_tokens_view_words_its_limits_and_names_what_is_invisible(tab, gpt2):
    view = tab.open(gpt2, "tokens")
    view.get_by_label("Text").fill("abc " * 3000)
    expect(tab.alert).to_contain_text("has 12,000 characters, and this view takes up to 10,000")
    expect(view.get_by_label("Text")).to_have_value("abc " * 3000)
    view.get_by_label("Text").fill("a\u00a0b\u200bc")
    expect(view.locator(".pieces bdi")).to_have_text(
        ["a", "\u2039U+00A0\u203a", "b", "\u2039U+200B\u203a", "c"]
    )
    expect(tab.alert).to_be_hidden()
    for terms, problem in (
        (("2 0 2 4", "2 0 2 0", "1 9 9 0 1"), None),
        (("king", "king", ""), "The terms cancel out"),
        (("a " * 70, "", ""), "The sum has 70 tokens, and this view takes 1 to 64 tokens"),
    ):
        for name, term in zip("abc", terms, strict=True):
            view.locator(f"input[name={name}]").fill(term)
        press(view, "Find nearest")
        assert view.locator(".bar").count() == (0 if problem else 10)
        expect(tab.alert).to_contain_text(problem) if problem else expect(tab.alert).to_be_hidden()


def test_a_tokens_neighbours_come_into_sight(tab, gpt2):
    view = tab.open(gpt2, "tokens")
    view.get_by_label("Text").fill(SENTENCE * 5)
    press(idle(view), "·dog")
    expect(view.locator(".bar").first).to_be_in_viewport()


def test_the_menus_links_stay_in_place_when_one_is_chosen(tab, gpt2):
    tab.open(gpt2, "chat")
    links = tab.page.locator("nav a:visible")
    before = [link.bounding_box() for link in links.all()]
    tab.view("tokens")
    assert [link.bounding_box() for link in links.all()] == before


def test_the_box_and_the_predicted_text_are_one_and_a_double_click_takes_one_token(tab, gpt2):
    view = tab.open(gpt2, "next")
    box = view.get_by_label("Text")
    box.fill("one two three")
    press(view, "Predict")
    view.locator("button.bar").first.dblclick(delay=300)
    idle(view)
    assert box.input_value() == "one two three four"
    box.fill("Monday, Tuesday,")
    press(view, "Take the likeliest")
    assert (
        box.input_value() == "Monday, Tuesday, Wednesday" == "".join(texts(view, ".piece")).replace("·", " ")
    )


def test_a_slow_answer_never_overwrites_a_newer_one(tab, gpt2):
    view, held = tab.open(gpt2, "attention"), tab.hold("inspect/attention")
    view.get_by_role("button", name="Look").click()
    tab.wait_for(lambda: held)
    view.get_by_label("Text").fill("new words")
    press(view, "Look")
    held[0].continue_()
    tab.page.wait_for_timeout(1000)
    assert texts(view, "[data-out=tokens] button") == ["new", "·words"]
    expect(tab.alert).to_be_hidden()


def test_a_step_of_the_loops_that_failed_is_tried_again(tab, server):
    view = tab.open(server, "loops")
    press(view, "Start")
    press(view, "Next step")
    tab.page.route("**/inspect/trace", lambda route: route.abort(), times=1)
    press(view, "Next step")
    assert view.locator(".card").count() == 2
    press(view, "Next step")
    expect(view.locator(".card").last).to_contain_text("In all: 2 calls")
    expect(tab.alert).to_be_hidden()


def test_the_pages_tool_adds_exactly(tab, gpt2):
    tab.open(gpt2, "loops")
    run = "async text => (await import('./page/parts/tool.js')).runTool({function: {arguments: text}})"
    for a, b in (
        ("2.5", "0.25"),
        ("1234567", "1"),
        ("0.1", "0.2"),
        ("-0.75", "0.7"),
        ("5", "-5"),
        ("70", "30"),
        ("1.5e3", "2E-2"),
        ("12345678901234567890123", "1"),
    ):
        exact = format((Decimal(a) + Decimal(b)).normalize(), "f")
        assert tab.page.evaluate(run, f'{{"b": {b}, "a": {a}}}')["content"] == f"{a} + {b} = {exact}"


def test_the_roofline_shows_every_kind_of_step_in_its_order(tab, server):
    view = tab.open(server, "speed")
    press(view, "Measure")
    places = {
        kind: [mark.bounding_box()["x"] for mark in view.locator(f"svg .{kind}-step").all()]
        for kind in ("decode", "guess", "batch", "prefill")
    }
    between = places["guess"] + places["batch"]
    assert all(places.values())
    assert max(places["decode"]) < min(between) < max(between) < max(places["prefill"])
    expect(view.locator("svg")).to_contain_text(
        re.compile(r"Memory: [\d.,]+ GB/s.*Arithmetic: [\d.,]+ GFLOP/s")
    )


def test_a_transcripts_stop_string_is_no_part_of_the_guessed_reply(tab, gpt2):
    press(view := tab.open(gpt2, "speculation"), "Run")
    asked = user(view.get_by_label("Message").input_value())
    (choice,) = gpt2.ok(CHAT, messages=asked, temperature=0, max_tokens=96)["choices"]
    assert (guessed_reply(view), "stop") == (choice["message"]["content"], choice["finish_reason"])


def test_a_prompt_of_the_pages_own_that_does_not_fit_names_the_option(tab, serve_model, tiny):
    server = serve_model(tiny("llama"), max_context=64)
    for name, button in (("cache", "Time it"), ("cache", "Fill the pool"), ("loops", "Start")):
        press(tab.open(server, name), button)
        expect(tab.alert).to_have_text(re.compile(r"^[^\n]*context of 64 tokens. Raise --max-context[^\n]*$"))
