import { action, cachedPrompt, h, legend, sized } from "./parts.js";
import { call, chatChunks } from "./server.js";
import { TOOLS, runTool } from "./tool.js";

const LONGEST_REPLY = 400;

export default function (section, out, model) {
  const form = section.querySelector("form");
  let history = [];
  let stopper;

  function showContext(parts) {
    const used = Object.values(parts).reduce((sum, count) => sum + count);
    const names = { system: "system prompt", tools: "tools", history: "history", reply: "reply" };
    const present = Object.entries(parts).filter(([, count]) => count);
    out.context.replaceChildren(
      h("h3", "", `Context window: ${used} of ${model.context} tokens`),
      h("div", "meter", ...present.map(([name, count]) => sized(name, count / model.context))),
      legend(Object.fromEntries(Object.entries(parts).map(([name, count]) => [name, `${names[name]} ${count}`]))),
    );
  }

  function figures({ timings, prefix_cache: cache, speculation }, tokens) {
    const place = cache.diverged_at ? ` at token ${cache.diverged_at.token}` : "";
    const facts = [
      `First token after ${Math.round(timings.ttft_ms)} ms`,
      timings.decode_tok_s && `${timings.decode_tok_s.toFixed(1)} tokens a second`,
      speculation.drafted && `${speculation.accepted} of ${speculation.drafted} guesses accepted`,
      cache.miss_reason ? `Miss: ${cache.miss_reason}${place}` : "No miss",
    ];
    const details = h("details", "", h("summary", "", "The prompt"), ...cachedPrompt(tokens, cache));
    for (const earlier of out.log.querySelectorAll("details")) earlier.open = false;
    details.open = true;
    return [h("p", "note", facts.filter(Boolean).join(" · ")), details];
  }

  async function reply(turns, toolChoice) {
    const system = form.system.value ? [{ role: "system", content: form.system.value }] : [];
    const body = { messages: [...system, ...turns], tools: form.tools.checked ? TOOLS : [], tool_choice: toolChoice };
    const { tokens, parts } = await call("inspect/prompt", body);
    const [thought, text] = [h("div", "said note"), h("div", "said")];
    const card = out.log.appendChild(h("div", "card", thought, text));
    const calls = [];
    const options = { max_tokens: LONGEST_REPLY, stream_options: { continuous_usage_stats: true } };
    for await (const chunk of chatChunks({ ...body, ...options }, stopper.signal)) {
      const { delta } = chunk.choices[0];
      text.append(delta.content);
      thought.append(delta.reasoning_content ?? "");
      calls.push(...(delta.tool_calls ?? []));
      showContext({ ...parts, reply: chunk.usage.completion_tokens });
      if (chunk.timings) card.append(...figures(chunk, tokens));
    }
    const results = calls.map(runTool);
    text.after(...results.map((result) => h("div", "said", `Called add: ${result.content}`)));
    return [{ role: "assistant", content: text.textContent, reasoning_content: thought.textContent, tool_calls: calls }, ...results];
  }

  form.onsubmit = action(section, async () => {
    const content = form.message.value;
    if (!content) return;
    const turns = [...history, { role: "user", content }];
    out.log.append(h("div", "card said user", content));
    form.message.value = "";
    stopper = new AbortController();
    [form.stop.disabled, form.clear.disabled] = [false, true];
    try {
      turns.push(...(await reply(turns, "auto")));
      if (turns.at(-1).role === "tool") turns.push(...(await reply(turns, "none")));
      history = turns;
    } catch (error) {
      out.log.append(h("p", "note", "That turn is not part of the conversation."));
      form.message.value ||= content;
      if (!stopper.signal.aborted) throw error;
    } finally {
      [form.stop.disabled, form.clear.disabled] = [true, false];
      form.scrollIntoView({ block: "nearest" });
    }
  });
  form.stop.onclick = () => stopper.abort();
  form.clear.onclick = () => {
    history = [];
    out.log.replaceChildren();
    out.context.replaceChildren();
  };
}
