"""The chat view: what a turn cost and why, and that nothing typed is lost."""

import re
import signal

import pytest
from playwright.sync_api import expect

from browsing import MARKUP, Tab, idle, press, say, texts
from scripted import Script, save_family
from serving import serve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that reasons and calls tools."""
    return save_family("hermes", tmp_path_factory.mktemp("hermes"))


@pytest.fixture
def scripted(folder, serve_model):
    running = serve_model(folder, kv_cache_tokens=1024)
    running.script = Script(running.service)
    running.script.text = "Yes."
    return running


def counts(chat):
    """Of the last prompt: its cached tokens, and its computed ones."""
    return [int(texts(chat, f".legend .{name}")[-1].split()[0]) for name in ("cached", "computed")]


def test_a_real_model_shows_hits_a_changed_system_prompt_and_the_context(tab, server):
    chat = tab.open(server, "chat")
    assert say(chat, f"Say {MARKUP}").startswith("This is a new prompt.")
    assert re.match("Nothing earlier changed|The same messages", say(chat, "Again."))
    chat.get_by_label("System prompt").fill(MARKUP)
    assert say(chat, "Once more.").startswith("You changed the system prompt.")
    assert "system" in texts(chat, ".text .cached")[-1] and MARKUP in texts(chat, ".text .computed")[-1]
    expect(chat.locator(".legend .tools")).to_have_text("tools 0")
    chat.get_by_label("Offer a tool").check()
    say(chat, "Add 2 and 3.", longest=60)
    assert any(cost.startswith("You changed the tools.") for cost in texts(chat, ".cost"))
    expect(chat.locator(".legend .tools")).to_have_text(re.compile(r"tools [1-9]\d+"))


@pytest.mark.parametrize("place", [0, 1, 2, 4])
def test_any_message_can_be_edited_and_costs_all_that_follows_it(tab, scripted, place):
    chat = tab.open(scripted, "chat")
    for question in ("One?", "Two?", "Three?"):
        say(chat, question)
    said = texts(chat, ".words")
    chat.get_by_role("button", name="Edit").nth(place).click()
    chat.get_by_label("New text").fill("Łódź")
    press(chat, "Send again")
    assert texts(chat, ".words") == [*said[:place], "Łódź", *said[place + 1 :]]
    assert texts(chat, ".text .computed")[-1].startswith("Łódź")
    cost = chat.locator(".cost").last.inner_text()
    assert cost.startswith(f"You changed the conversation at message {place + 1}.")
    assert f"{counts(chat)[1]} tokens had to be computed" in cost
    assert say(chat, "Four?").startswith("Nothing earlier changed")


def test_a_conversation_that_has_outgrown_the_context_can_be_shortened(tab, scripted):
    chat = tab.open(scripted, "chat")
    say(chat, "x" * 800)
    say(chat, "y" * 300)
    expect(tab.alert).to_contain_text("maximum context length is 1024 tokens")
    expect(chat.get_by_label("Message")).to_have_value("y" * 300)
    chat.get_by_role("button", name="Remove").click()
    press(chat, "Send")
    assert texts(chat, ".words") == ["y" * 300, "Yes."]
    expect(tab.alert).to_be_hidden()


def test_another_tabs_system_prompt_is_not_blamed_on_this_one(tab, scripted):
    first = tab.open(scripted, "chat")
    first.get_by_label("System prompt").fill("You are a helpful pirate. Answer briefly.")
    say(first, "Hello")
    assert say(Tab(tab.page.context).open(scripted, "chat"), "Hello").startswith("This is a new prompt.")


def test_an_eviction_is_seen_as_it_happens_and_the_next_turn_names_it(tab, scripted):
    say(chat := tab.open(scripted, "chat"), "Remember this. " * 10)
    cache = tab.view("cache")
    expect(cache.locator("[data-out=evictions]")).to_contain_text("No evictions")
    expect(cache.locator("[data-out=batches]")).to_contain_text("No step has run")
    press(cache, "Fill the pool")
    expect(cache.locator(".pool .e").first).to_be_visible()
    expect(cache.locator("[data-out=evictions]")).to_contain_text("Evicted in the last minute")
    assert "evicted" in say(tab.view("chat"), "Well?")
    assert counts(chat)[0] == 0


def test_a_reasoning_models_thought_stands_apart_and_a_cut_in_it_is_explained(tab, scripted):
    scripted.script.text = "<think>\nDvořák, I think.\n</think>\n\nDvořák ✓"
    chat = tab.open(scripted, "chat")
    say(chat, "Who?", longest=100)
    assert [texts(chat, part)[-1] for part in (".thought", ".words")] == ["Dvořák, I think.", "Dvořák ✓"]
    assert not chat.locator(".card .caution").count()
    assert say(chat, "Sure?", longest=100).startswith("Nothing earlier")  # the template keeps one thought
    assert "drops old reasoning" in say(chat, "Really?", longest=6)
    expect(chat.locator(".caution").last).to_contain_text("limit of 6 tokens. The model was still thinking")
    scripted.script.text = "Yes."
    chat.get_by_label("Think before").uncheck()
    say(chat, "Quickly.")
    assert texts(chat, ".text")[-1].endswith("<think>\n\n</think>\n\n")


def test_a_reply_that_fills_the_context_says_so_and_stays_in_sight(tab, scripted):
    scripted.script.text = "line\n" * 400
    chat = tab.open(scripted, "chat")
    say(chat, "Go on.\n" * 30, longest=5000)
    expect(chat.locator(".caution").last).to_contain_text("filled the model's context of 1,024 tokens")
    expect(chat.get_by_role("button", name="Stop")).to_be_in_viewport()
    expect(box := chat.locator(".text").last).to_be_in_viewport()
    assert box.evaluate(
        "box => box.firstChild.getBoundingClientRect().bottom <= box.getBoundingClientRect().bottom"
    )
    speculation = tab.view("speculation")
    press(speculation, "Run")
    expect(speculation.locator(".caution")).to_contain_text("cut off at this view's limit of 96 tokens")


def test_enter_during_a_reply_sends_nothing_and_loses_nothing(tab, scripted):
    chat, held = tab.open(scripted, "chat"), tab.hold("v1/chat/completions")
    box = chat.get_by_label("Message")
    box.fill("First")
    box.press("Enter")
    tab.wait_for(lambda: held)
    box.fill("Second")
    box.press("Enter")
    box.fill("Half typ")
    held[0].continue_()
    assert (texts(idle(chat), ".words"), box.input_value()) == (["First", "Yes."], "Half typ")


def test_a_reload_keeps_the_chat_the_settings_and_all_typed_text(tab, scripted):
    chat, page = tab.open(scripted, "chat"), tab.page
    chat.get_by_label("System prompt").fill("Be Łódź.")
    page.get_by_role("checkbox", name="Speculation").uncheck()
    page.get_by_role("button", name="Light / dark").click()
    tab.view("attention").get_by_label("Text").fill("Dvořák")
    say(tab.view("chat"), "One?")
    held = tab.hold("v1/chat/completions")
    chat.get_by_label("Message").fill("On its way")
    chat.get_by_role("button", name="Send").click()
    tab.wait_for(lambda: held)
    page.reload()
    expect(chat.locator(".words")).to_have_text(["One?", "Yes."])
    expect(chat.get_by_label("Message")).to_have_value("On its way")
    expect(chat.get_by_label("System prompt")).to_have_value("Be Łódź.")
    expect(page.get_by_role("checkbox", name="Speculation")).not_to_be_checked()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    assert say(chat, "Two?").startswith("Nothing earlier changed")
    expect(tab.view("attention").get_by_label("Text")).to_have_value("Dvořák")


def test_stop_works_on_a_paused_server_and_the_next_turn_is_not_blamed(tab, tiny):
    with serve(tiny("llama")) as server:
        chat = tab.open(server, "chat")
        say(chat, "One?", longest=1)
        server.process.send_signal(signal.SIGSTOP)
        chat.get_by_label("Message").fill("Two?")
        chat.get_by_role("button", name="Send").click()
        chat.get_by_label("Message").fill("More")
        press(chat, "Stop")
        expect(chat.get_by_label("Message")).to_have_value("Two?\nMore")
        expect(tab.alert).to_contain_text("isn't answering")
        server.process.send_signal(signal.SIGCONT)
        assert re.match("Nothing earlier changed|The same messages", say(chat, "Three?"))
        expect(tab.alert).to_be_hidden()


def test_the_page_outlives_a_restart_with_another_model_and_a_smaller_pool(tab, tiny):
    with serve(tiny("llama"), "--kv-cache-tokens", 1024) as server:
        chat = tab.open(server, "chat")
        say(chat, "One?")
        expect(tab.view("cache").locator(".pool span")).to_have_count(32)
        expect(tab.page.get_by_role("link", name="Experts")).to_be_hidden()
        tab.view("chat")
    expect(tab.alert).to_contain_text("The server isn't answering")
    say(chat, "Kept ✓")
    tab.view("attention").get_by_label("Text").fill("the cat")
    press(attention := tab.view("attention"), "Look")
    tokens = tab.view("tokens")  # for the first time

    with serve(tiny("granitemoe"), "--kv-cache-tokens", 192, port=server.url.rpartition(":")[2]):
        expect(tab.page.get_by_role("status")).to_contain_text("The server is back")
        expect(tab.alert).to_be_hidden()
        expect(tab.page.locator("#model")).to_have_text(tiny("granitemoe").name)
        expect(tab.page.get_by_role("link", name="Experts")).to_be_visible()
        expect(tokens.locator(".pieces button").first).to_be_visible()
        press(tab.view("attention"), "Look")
        expect(attention.locator(".heads .card")).to_have_count(4)
        expect(tab.view("cache").locator(".pool span")).to_have_count(6)
        expect(tab.view("chat").get_by_label("Message")).to_have_value("Kept ✓")
        expect(chat.locator("[data-out=context]")).to_contain_text("of 192 tokens")
        assert "as after a restart" in say(chat, "Two?")
        expect(tab.page.get_by_role("status")).to_be_hidden()


@pytest.mark.parametrize("editing", [False, True])
def test_a_lost_cache_is_named_even_where_a_classmate_has_brought_back_its_start(tab, scripted, editing):
    chat = tab.open(scripted, "chat")
    say(chat, "One?")
    say(chat, "Two?")
    scripted.http.delete("/v1/cache")
    say(Tab(tab.page.context).open(scripted, "chat"), "One?")
    scripted.script.text = "No."
    if editing:
        chat.get_by_role("button", name="Edit").nth(2).click()
        chat.get_by_label("New text").fill("Two!")
        press(chat, "Send again")
        assert tab.page.evaluate("document.activeElement.closest('.log') !== null")
    else:
        say(chat, "Three?")
    cost = chat.locator(".cost").last.inner_text()
    assert "The server no longer had all" in cost and cost.startswith("You changed") == editing


def test_a_double_click_removes_one_turn(tab, scripted):
    chat = tab.open(scripted, "chat")
    for question in ("One?", "Two?", "Six?"):
        say(chat, question)
    chat.get_by_role("button", name="Remove").first.dblclick()
    assert texts(chat, ".user .words") == ["Two?", "Six?"]
