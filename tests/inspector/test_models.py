"""The views that only some models have, and text outside ASCII in all of them."""

import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from browsing import guessed_reply, idle, press, say, texts
from scripted import Script, save_family
from serving import serve
from tokenloom.options import DEFAULT_MODEL

pytestmark = pytest.mark.slow

FOREIGN = "Łódź, Dvořák ✓ 日本語 🦊 שלום"  # the tiny models have a token for each of its bytes


def from_labels(labels):
    """The text that tokens' labels stand for."""
    spelt = "".join(labels).replace("·", " ").encode()
    return re.sub(rb"\\x(\w\w)", lambda byte: bytes.fromhex(byte[1].decode()), spelt).decode()


def test_text_outside_ascii_is_whole_in_every_view_that_shows_text(tab, serve_model, tiny):
    server = serve_model(tiny("granitemoe", max_position_embeddings=2048), speculate="3")
    script = Script(server.service)
    script.text = FOREIGN

    chat = tab.open(server, "chat")
    say(chat, "ó", longest=99)
    chat.get_by_role("button", name="Edit").first.click()
    chat.get_by_label("New text").fill("ö")  # its first byte is that of ó, so the cached part ends inside it
    press(chat, "Send again")
    assert texts(chat, ".words") == ["ö", FOREIGN]
    assert "user\nö<|im_end|>" in texts(chat, ".text")[-1]

    for name, start, pieces in (
        ("tokens", None, ".pieces bdi"),
        ("next", "Predict", ".piece"),
        ("attention", "Look", "[data-out=tokens] bdi"),
        ("experts", "Look", "[data-out=tokens] bdi"),
    ):
        (view := tab.view(name)).get_by_label("Text").fill(FOREIGN)
        press(view, start) if start else idle(view)
        assert from_labels(texts(view, pieces)) == FOREIGN

    (view := tab.view("speculation")).get_by_label("Message").fill(f"Say {FOREIGN}")
    for guessing in (True, False):
        tab.page.get_by_role("checkbox", name="Speculation").set_checked(guessing)
        press(view, "Run")
        assert (guessed_reply(view), bool(view.locator(".text .accepted").count())) == (FOREIGN, guessing)

    press(view := tab.view("cache"), "Time it")
    assert from_labels(texts(view, ".timed:first-child bdi")) == FOREIGN.encode()[:8].decode()

    script.text = '<tool_call>[{"name": "add", "arguments": {"a": 2.5, "b": 1234567}}]</tool_call>'
    (view := tab.view("loops")).get_by_label("Question").fill(FOREIGN)
    press(view, "Start")
    press(view, "Next step")
    script.text = FOREIGN
    press(view, "Next step")
    first_prompt, _, result, second_prompt, answer = texts(view, ".text")
    assert FOREIGN in first_prompt and FOREIGN in second_prompt and answer.startswith(FOREIGN)
    assert result == "2.5 + 1234567 = 1234569.5"
    assert "\N{REPLACEMENT CHARACTER}" not in tab.page.locator("main").text_content()


def test_half_a_character_waits_for_its_other_half_before_it_enters_the_box(tab, server):
    view = tab.open(server, "next")
    view.get_by_label("Text").fill(typed := "🦊 🦊 🦊 🦊 🦊")
    seen = []
    for _ in range(3):
        press(view, "Take the likeliest")
        seen.append(view.get_by_label("Text").input_value().removeprefix(typed))
        assert view.get_by_text("only part of a character").is_visible() == (seen[-1] == " ")
    assert seen == [" ", " ", " 🦊"]


def test_a_reasoning_model_gets_through_the_two_loops_without_thinking(tab, serve_model, tmp_path):
    server = serve_model(save_family("hermes", tmp_path))
    Script(server.service).text = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    view = tab.open(server, "loops")
    press(view, "Start")
    press(view, "Next step")
    prompt, _, result = texts(view, ".text")
    assert prompt.endswith("<think>\n\n</think>\n\n") and result == "1 + 2 = 3"


def test_the_experts_view_shows_each_tokens_choices_and_counts_them(tab, tiny):
    with serve(tiny("qwen3-moe-mixed", mlp_only_layers=[])) as server:
        view = tab.open(server, "experts")
        assert texts(view, "option") == ["1", "3"]  # the others are dense
        view.get_by_label("Text").fill(text := "the cat sat on the mat with you")
        press(view, "Look")
        ids = [token["id"] for token in server.ok("/inspect/tokens", text=text)["tokens"]]
        layers = server.ok("/inspect/experts", tokens=ids)["layers"]
    for layer in layers:
        view.get_by_label("Layer", exact=False).first.select_option(str(layer["layer"]))
        assert texts(view, ".pieces small") == [" ".join(map(str, own)) for own in layer["experts"]]
        uses = Counter(expert for own in layer["experts"] for expert in own)
        expect(view.locator("[data-out=evenness] rect")).to_have_text(
            [re.compile(f"Expert {expert}: {uses[expert]} token") for expert in range(9)]
        )
    view.get_by_role("button", name="·cat").click()
    woken = [f"Layer {each['layer']}, expert {expert}:" for each in layers for expert in each["experts"][3]]
    expect(view.locator("[data-out=path] .mark")).to_contain_text(woken)


def test_the_weights_view_sets_a_row_beside_its_codes(tab, serve_model, tiny):
    server = serve_model(tiny("llama"), quantize="int4")
    view = tab.open(server, "weights")
    view.get_by_label("Row", exact=True).fill("5")
    idle(view).get_by_role("slider", name="Group").fill("2")
    row = server.ok("/inspect/weights", matrix=int(view.get_by_label("Matrix").input_value()), row=5)
    cells = texts(view.locator("table").last, "td")
    assert [float(cell) for cell in cells[1::5]] == pytest.approx(row["original"][64:96], rel=0.01)
    assert cells[2::5] == [f"{code:04b}" for code in row["forms"][-1]["codes"][64:96]]
    view.get_by_label("Row", exact=True).fill("99999")
    expect(tab.alert).to_contain_text("This matrix has rows 0 to")


@pytest.mark.parametrize("name, reason", [("experts", "has no experts"), ("weights", "--quantize int4")])
def test_a_view_that_does_not_apply_is_not_offered_and_says_why(tab, serve_model, tiny, name, reason):
    tab.open(serve_model(tiny("llama")), "chat")
    expect(tab.page.locator(f"nav [href='#{name}']")).to_be_hidden()
    expect(tab.view(name).locator(".excuse")).to_contain_text(reason)
    expect(tab.view(name).locator("form")).to_be_hidden()


def test_a_hybrid_shows_its_snapshots_and_the_one_that_a_turn_resumed_from(tab, serve_model, tiny):
    server = serve_model(tiny("qwen3_5"))
    Script(server.service).text = "Yes."
    chat = tab.open(server, "chat")
    say(chat, "What is the weather like in the hills today?")
    expect(chat.locator("details").last).to_contain_text("found none, and started from nothing")
    say(chat, "And tomorrow?")
    kept = (
        chat.locator("details")
        .last.locator(".snapshot")
        .evaluate_all("all => all.map(e => +e.dataset.position)")
    )
    chat.get_by_role("button", name="Edit").first.click()
    chat.get_by_label("New text").fill("What is the weather like in the hills now?")
    press(chat, "Send again")
    cached = int(texts(chat, ".legend .cached")[-1].split()[0])
    assert cached in kept[:-2]
    expect(chat.locator("details").last.locator(".resumed")).to_have_attribute("data-position", str(cached))
    expect(chat.locator("details").last).to_contain_text(f"resumed from the snapshot after token {cached}")
    expect(chat.locator(".cost").last).to_contain_text("can go on only from a snapshot")
    expect(tab.view("cache").locator(".pool .k").first).to_be_visible()

    view = tab.view("attention")
    assert view.get_by_label("Layer").input_value() == "3"
    view.get_by_label("Layer").select_option("0")
    expect(view).to_contain_text("This layer has no attention")


def test_a_window_and_a_sink_are_named_where_they_take_attention(tab, serve_model, tiny):
    view = tab.open(serve_model(tiny("gpt-oss"), max_context=512), "attention")
    view.get_by_label("Text").fill("x" * 30)
    press(view, "Look")
    head = view.locator(".heads .card").first
    assert head.locator(".unseen").count() == 30 - 23
    shown = [float(text.strip("<%")) for text in texts(head, ".weight:not(.unseen) small")]
    assert texts(head, "bdi")[-1] == "(sink)" and sum(shown) == pytest.approx(100, abs=1)


def test_a_call_that_never_ends_stops_the_two_loops_with_its_reason(tab, serve_model, tiny):
    server = serve_model(tiny("llama", max_position_embeddings=2048))
    Script(server.service).text = '<tool_call>[{"name": "add", "arguments": {"a": ' + "1" * 200
    press(view := tab.open(server, "loops"), "Start")
    expect(view.locator(".card")).to_contain_text(re.compile("limit of 128 tokens.*never finished its call"))
    expect(view.get_by_role("button", name="Next step")).to_be_disabled()


def test_the_default_model_ends_the_two_loops_with_an_answer_in_words(tab, serve_model):
    view = tab.open(serve_model(DEFAULT_MODEL, kv_cache_tokens=1024), "loops")
    for button in ("Start", "Next step", "Next step"):
        press(view, button)
    assert re.match(r"[A-Z][\w ]* 5555\.", texts(view, ".text")[-1])
