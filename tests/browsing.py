"""Drives the inspector's page in Chromium, at the width of a phone."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=120_000)


@contextmanager
def chromium():
    paths = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (path := next(filter(None, paths), None)):
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Tab:
    """It notes every error of a script, and every request that goes anywhere but to the server."""

    def __init__(self, context):
        self.page, self.problems, self._urls = context.new_page(), [], ("data:",)
        self.page.set_default_timeout(120_000)
        self.page.on("console", self._heard)
        self.page.on("pageerror", lambda error: self.problems.append(error))
        self.page.on(
            "request", lambda sent: sent.url.startswith(self._urls) or self.problems.append(sent.url)
        )
        self.alert = self.page.get_by_role("alert")

    def _heard(self, message):
        if not message.text.startswith("Failed to load resource"):  # as the browser logs every refusal
            self.problems.append(message.text)

    def open(self, server, name):
        self._urls += (server.url,)
        self.page.goto(f"{server.url}/#{name}")
        expect(self.page.locator("#model")).not_to_be_empty()
        return idle(self.view(name))

    def view(self, name):
        """Goes there without loading the page again."""
        self.page.evaluate("name => location.hash = name", name)
        expect(view := self.page.locator(f"[data-view={name}]")).to_be_visible()
        return view

    def hold(self, path):
        """The first request for that path is kept back. Gives the list that it will appear in."""
        held = []
        self.page.route(f"**/{path}", lambda route: route.continue_() if held else held.append(route))
        return held

    def wait_for(self, condition):
        for _ in range(6000):
            if condition():
                return
            self.page.wait_for_timeout(20)
        raise AssertionError("it never happened")

    def check(self):
        assert not self.problems
        assert not self.page.locator("main img, main b").count()
        assert self.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def idle(view):
    expect(view).to_have_attribute("aria-busy", "false")
    return view


def press(view, name):
    """By keyboard, and waits for what it starts."""
    expect(button := view.get_by_role("button", name=name).first).to_be_enabled()
    button.press("Enter")
    idle(view)


def say(chat, text, longest=8):
    """Gives the sentence that says what the turn cost."""
    chat.get_by_label("Longest reply").fill(str(longest))
    chat.get_by_label("Message").fill(text)
    press(chat, "Send")
    return chat.locator(".cost").last.inner_text()


def texts(view, selector):
    return view.locator(selector).all_text_contents()


def guessed_reply(view):
    """The speculation view's text, without the rejected guesses."""
    return view.locator(".text").evaluate(
        "box => { const copy = box.cloneNode(true);"
        " copy.querySelectorAll('del').forEach(each => each.remove()); return copy.textContent }"
    )
