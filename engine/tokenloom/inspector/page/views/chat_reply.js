// Gets one reply from the server, with the figures that go under it.

import { model } from "../parts/connection.js";
import { accountFor } from "../parts/prompt.js";
import { ending, ids, whole } from "../parts/text.js";
import { TOOLS } from "../parts/tool.js";
import { NEAR, explainCost } from "./chat_cost.js";

function factsOf({ timings, speculation }) {
  const facts = [
    `First token after ${whole(timings.ttft_ms)} ms`,
    timings.decode_tok_s && `${timings.decode_tok_s.toFixed(1)} tokens a second`,
    speculation.drafted && `${speculation.accepted} of ${speculation.drafted} guesses accepted`,
  ];
  return facts.filter(Boolean).join(" · ");
}

/**
 * `asked` has the messages and the form's settings, and `before` is what the last call gave as `answered`.
 * `onProgress` is given the reply so far, and the tokens of each part of the context.
 */
export async function getReply(server, asked, before, onProgress) {
  const { system, messages, tools, think, longest } = asked;
  const body = {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages],
    tools: tools ? TOOLS : [],
    tool_choice: messages.at(-1).role === "tool" ? "none" : "auto",
    enable_thinking: model?.reasons ? think : null,
  };
  const { tokens, parts } = await server.post("inspect/prompt", body);
  const message = { role: "assistant", content: "", reasoning_content: "", tool_calls: [] };
  let last;
  for await (last of server.chat({
    ...body,
    max_tokens: longest,
    tool_stream: false,
    stream_options: { continuous_usage_stats: true },
  })) {
    const { delta } = last.choices[0];
    message.content += delta.content ?? "";
    message.reasoning_content += delta.reasoning_content ?? "";
    message.tool_calls.push(...(delta.tool_calls ?? []));
    onProgress(message, { ...parts, reply: last.usage.completion_tokens });
  }
  const cache = last.prefix_cache;
  const sent = {
    ...asked,
    prompt: ids(tokens),
    replyTokens: last.usage.completion_tokens,
    waitMs: last.timings.ttft_ms,
  };
  const cure = message.content
    ? "Raise Longest reply."
    : "The model was still thinking. Raise Longest reply, or turn thinking off.";
  const figures = {
    facts: factsOf(last),
    cost: explainCost(before, sent, cache, model.snapshots ? NEAR : 1),
    cutOff: ending(
      last.choices[0].finish_reason,
      last.usage,
      model.context,
      message.reasoning_content ? cure : "Raise Longest reply.",
    ),
    account: await accountFor(server, model, tokens, cache),
  };
  return { message, figures, answered: { ...sent, messages: [...messages, message] } };
}
