// Starts the page. All views are loaded with it, so that none depends on the server being there later.

import { announce, watchServer, whenModelChanges } from "./parts/connection.js";
import { h } from "./parts/elements.js";
import { browserStore, keepFields, tabStore } from "./parts/saved.js";
import { View } from "./parts/view.js";
import attention from "./views/attention.js";
import cache from "./views/cache.js";
import chat from "./views/chat.js";
import experts from "./views/experts.js";
import loops from "./views/loops.js";
import next from "./views/next.js";
import speculation from "./views/speculation.js";
import speed from "./views/speed.js";
import tokens from "./views/tokens.js";
import weights from "./views/weights.js";

const STARTERS = { chat, tokens, next, attention, experts, weights, cache, speed, speculation, loops };

const views = Object.entries(STARTERS).map(([name, start]) => {
  const view = new View(name);
  keepFields(view.section, tabStore, name);
  start(view);
  return view;
});

function showChosenView() {
  const chosen = views.find((view) => location.hash === view.link.hash) ?? views[0];
  for (const view of views) view.show(view === chosen);
  announce(chosen.problems);
}

function showModel({ name, models }) {
  const chooser = h("select", "", ...models.map((each) => new Option(each, each, false, each === name)));
  chooser.ariaLabel = "Model";
  chooser.onchange = () => (location.search = new URLSearchParams({ model: chooser.value }));
  document.getElementById("model").replaceChildren(models.length > 1 ? chooser : name);
}

const { style } = document.documentElement;
style.colorScheme = browserStore.get("theme") ?? "";
document.getElementById("theme").onclick = () => {
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  browserStore.set("theme", (style.colorScheme = dark ? "light" : "dark"));
};
keepFields(document.querySelector("header"), browserStore, "header");
addEventListener("hashchange", showChosenView);
whenModelChanges(showModel);
showChosenView();
watchServer();
