// Keeps asking whether the server is there and what it serves. The one place that says it is down, or back.

import { Server, Unreachable } from "./server.js";

const [PULSE_MS, PATIENCE_MS, NEWS_MS] = [1000, 6000, 4000];
const DOWN = "The server isn't answering. Nothing that you typed is lost, and the page will go on when it is back.";

const modelListeners = [];
const waiting = [];
let [trouble, problems, newsTimer] = ["", [], 0];

/** What the server last said of its model. It is undefined until the first answer. */
export let model;

export const whenModelChanges = (listener) => modelListeners.push(listener);
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Shows the open view's problems, after any with the server itself. */
export function announce(given = problems) {
  problems = given;
  const [alert, text] = [
    document.getElementById("problem"),
    [...new Set([trouble, ...problems])].filter(Boolean).join("\n"),
  ];
  if (alert.textContent !== text) alert.textContent = text;
  alert.hidden = !text;
}

function tell(news) {
  const status = Object.assign(document.getElementById("news"), { textContent: news, hidden: !news });
  clearTimeout(newsTimer);
  newsTimer = setTimeout(() => (status.hidden = true), NEWS_MS);
}

function setTrouble(text) {
  if (text !== trouble) tell(text ? "" : `The server is back, with ${model.name}.`);
  trouble = text;
  announce();
}

/** Says that the server is down, and resolves when it is back. */
export function serverLost() {
  setTrouble(DOWN);
  return new Promise((resolve) => waiting.push(resolve));
}

/** A model that was unloaded to make room for another is left so, unless the page knows nothing of it yet. */
async function describe() {
  const glance = await new Server(AbortSignal.timeout(PATIENCE_MS)).get("inspect/model", { load: false });
  if (glance.context) return glance;
  return model?.name === glance.name ? { ...model, ...glance } : new Server().get("inspect/model");
}

export async function watchServer() {
  for (; ; await pause(PULSE_MS)) {
    let described;
    try {
      described = await describe();
    } catch (error) {
      setTrouble(error instanceof Unreachable || error.name === "TimeoutError" ? DOWN : error.message);
      continue;
    }
    if (JSON.stringify(described) !== JSON.stringify(model)) {
      model = described;
      for (const listener of modelListeners) listener(model);
    }
    setTrouble("");
    for (const resolve of waiting.splice(0)) resolve();
  }
}
