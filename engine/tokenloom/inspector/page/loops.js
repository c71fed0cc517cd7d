import { action, cachedPrompt, h, joined } from "./parts.js";
import { trace } from "./server.js";
import { TOOLS, runTool } from "./tool.js";

function engineCard(title, traced) {
  const made = traced.steps.flatMap((step) => step.tokens);
  const note = h("p", "note", `The engine's loop: ${traced.steps.length} model runs wrote these ${made.length} tokens.`);
  return h("div", "card", h("h3", "", title), ...cachedPrompt(traced.prompt, traced.prefix_cache), note, h("div", "text", joined(made)));
}

/** The agent's loop, paused after each thing that it does. */
async function* roundTrip(question) {
  const messages = [{ role: "user", content: question }];
  const ask = (tool_choice) => trace({ messages, tools: TOOLS, tool_choice, parallel_tool_calls: false, max_tokens: 128 });
  const first = await ask("required");
  const { message } = first.choices[0];
  if (!message.tool_calls) throw new Error("The model ran out of tokens before it finished its call. Try another question.");
  yield engineCard("1. The agent sends the question and its tool, and the model writes a call", first);

  const result = runTool(message.tool_calls[0]);
  messages.push(message, result);
  yield h("div", "card", h("h3", "", "2. The agent runs the tool, with no model"), h("div", "text", result.content));

  const second = await ask("none");
  const card = engineCard("3. The agent sends everything again with the result, and the model answers", second);
  card.append(h("p", "", `In all: 2 calls to the engine, 1 tool call and ${first.steps.length + second.steps.length} model runs.`));
  return card;
}

export default function (section, out) {
  const form = section.querySelector("form");
  let trip;
  const advance = action(section, async (restart) => {
    if (restart) {
      trip = roundTrip(form.text.value);
      out.steps.replaceChildren();
    }
    const { value, done } = await trip.next();
    form.step.disabled = done;
    if (value) out.steps.append(value);
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    advance(true);
  };
  form.step.onclick = () => advance(false);
}
