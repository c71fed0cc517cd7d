import { model } from "../parts/connection.js";
import { h, note } from "../parts/elements.js";
import { accountFor, costMeter, promptText } from "../parts/prompt.js";
import { counted, ending, spell } from "../parts/text.js";
import { TOOLS, runTool } from "../parts/tool.js";

const LONGEST_REPLY = 128;
// Without this, a small model writes its call a second time in place of an answer.
const SYSTEM_PROMPT = "Call the tool once. Then give its result in one sentence that begins with 'The sum'.";

async function callEngine(server, messages, toolChoice, title) {
  const traced = await server.trace({
    messages: [{ role: "system", content: SYSTEM_PROMPT }, ...messages],
    tools: TOOLS,
    tool_choice: toolChoice,
    parallel_tool_calls: false,
    max_tokens: LONGEST_REPLY,
  });
  const account = await accountFor(server, model, traced.prompt, traced.prefix_cache);
  const [made, { message, finish_reason: reason }] = [traced.steps.flatMap((step) => step.tokens), traced.choices[0]];
  const cutOff = ending(reason, traced.usage, model.context, "Try another question.");
  const card = h(
    "div",
    "card",
    h("h3", "", title),
    ...costMeter(account),
    ...promptText(account),
    note(
      `The engine's loop: ${counted(traced.steps.length, "model run")} wrote these ${counted(made.length, "token")}.`,
    ),
    h("div", "text", spell(made)),
    cutOff && h("p", "caution", cutOff),
  );
  return { card, message, runs: traced.steps.length };
}

// The agent's loop, a step at a time. Each takes the trip so far and gives it one step on, with a card to show.
// Nothing changes until a step has succeeded, so one that fails can be tried again.

async function askForCall(server, { messages }) {
  const title = "1. The agent sends the question and its tool, and the model writes a call";
  const { card, message, runs } = await callEngine(server, messages, "required", title);
  if (!message.tool_calls) card.append(note("The model never finished its call, so the agent has nothing to run."));
  return { card, messages: [...messages, message], runs, next: message.tool_calls && useTool };
}

function useTool(_, { messages, runs }) {
  const result = runTool(messages.at(-1).tool_calls[0]);
  const card = h(
    "div",
    "card",
    h("h3", "", "2. The agent runs the tool, with no model"),
    h("div", "text", result.content),
  );
  return { card, messages: [...messages, result], runs, next: askForAnswer };
}

async function askForAnswer(server, trip) {
  const title = "3. The agent sends everything again with the result, and the model answers";
  const { card, runs } = await callEngine(server, trip.messages, "none", title);
  card.append(h("p", "", `In all: 2 calls to the engine, 1 tool call and ${counted(trip.runs + runs, "model run")}.`));
  return { card };
}

export default function (view) {
  const { form, out } = view;
  let trip;

  const advance = view.task(
    async (server) => {
      trip = await trip.next(server, trip);
      form.step.disabled = !trip.next;
      out.steps.appendChild(trip.card).scrollIntoView({ block: "nearest" });
    },
    { ownPrompt: true },
  );

  form.onsubmit = () => {
    trip = { messages: [{ role: "user", content: form.text.value }], next: askForCall };
    form.step.disabled = false;
    out.steps.replaceChildren();
    advance();
  };
  form.step.onclick = () => view.stopButton.disabled && advance();
  view.forEachModel(() => {
    form.step.disabled = true;
    out.steps.replaceChildren();
  });
}
