// How a chat's messages look.

import { button, h, legend, note, sendOnEnter, sized } from "../parts/elements.js";
import { costMeter, promptText } from "../parts/prompt.js";
import { whole } from "../parts/text.js";

const SPEAKERS = { user: "You", assistant: "The model", tool: "The tool" };
const PARTS = { system: "system prompt", tools: "tools", history: "history", reply: "reply" };

function said(className, text) {
  return Object.assign(h("div", className, text), { dir: "auto" });
}

function report({ facts, cost, cutOff, account }, isLatest) {
  const prompt = account.pieces && h("details", "", h("summary", "", "The prompt"), ...promptText(account));
  if (prompt) prompt.open = isLatest;
  return [cutOff && h("p", "caution", cutOff), note(facts), ...costMeter(account), h("p", "cost", cost), prompt];
}

/** `actions` has a function for each of its buttons, by the button's text. */
export function messageCard({ message, figures }, index, actions, isLatest) {
  const buttons = Object.entries(actions).map(([text, act]) => button(text, act));
  const calls = (message.tool_calls ?? []).map((call) =>
    said("said", `Calls ${call.function.name} with ${call.function.arguments}`),
  );
  return h(
    "div",
    `card ${message.role}`,
    h("div", "speaker", h("small", "", `${index + 1}. ${SPEAKERS[message.role]}`), ...buttons),
    said("said thought", message.reasoning_content),
    said("said words", message.content),
    ...calls,
    ...(figures ? report(figures, isLatest) : []),
  );
}

export function editorCard(text, onInput, actions) {
  const box = Object.assign(h("textarea", ""), {
    value: text,
    rows: 3,
    dir: "auto",
    oninput: () => onInput(box.value),
  });
  const buttons = Object.entries(actions).map(([name, act]) => button(name, act));
  buttons[0].className = "primary";
  sendOnEnter(box, buttons[0]);
  return h("div", "card editor", h("label", "", "New text", box), h("div", "row", ...buttons));
}

export function contextMeter(parts, context) {
  const present = Object.entries(parts).filter(([, count]) => count > 0);
  const used = Object.values(parts).reduce((sum, count) => sum + count);
  return [
    h("h3", "", `Context window: ${whole(used)} of ${whole(context)} tokens`),
    h("div", "meter", ...present.map(([name, count]) => sized(name, count / context))),
    legend(Object.fromEntries(Object.entries(parts).map(([name, count]) => [name, `${PARTS[name]} ${whole(count)}`]))),
  ];
}
