// Says in a sentence what a prompt cost, and why.
//
// The server must guess which conversation a request belongs to, and a class sends many that are alike. The page knows
// what its own user changed. So it takes from the server only the reasons that lie in the cache itself.

import { counted, whole } from "../parts/text.js";

export const NEAR = 16; // tokens: a snapshot may lie so far before the point that it serves, and a reply may lose so many at its end
const FORGOTTEN =
  "The server no longer had all of this conversation, as after a restart or a change of model, so it computed old text again.";

const IN_THE_CACHE = {
  evicted: "The pool ran out of room and evicted blocks of this text, so they had to be computed again.",
  expired: "Blocks of this text went unused for longer than the server keeps them, so they had to be computed again.",
  disabled: "This server's prefix cache is turned off, so every prompt is computed from its start.",
  no_snapshot: "More of the text matched, but this model can go on only from a snapshot, and there was none nearer.",
  rerendered:
    "The same messages came out as other tokens than before, so the rest was computed again. That happens when the " +
    "template drops old reasoning, or when the model split a word of its reply differently from the tokenizer.",
};

/** The first thing that differs between two requests, in the order in which the model reads them. */
function changeBetween(before, now) {
  if (before.system !== now.system) return "changed the system prompt";
  if (before.tools !== now.tools) return "changed the tools";
  const same = (message, index) =>
    index >= now.messages.length || JSON.stringify(message) === JSON.stringify(now.messages[index]);
  const changed = before.messages.findIndex((message, index) => !same(message, index));
  if (changed >= 0) return `changed the conversation at message ${changed + 1}`;
  return before.think === now.think ? "" : "switched thinking on or off";
}

/** How many tokens the cache would have had for this prompt, at the least, had it lost nothing. */
function expected(before, now, change) {
  const differs = before.prompt.findIndex((token, index) => token !== now.prompt[index]);
  if (differs < 0 && !change && now.messages.length > before.messages.length)
    return before.prompt.length + Math.max(before.replyTokens - NEAR, 0);
  return differs < 0 ? before.prompt.length : differs;
}

/** `before` is the last request that was answered, with its reply and its figures. `slack` is what a hit may fall short by. */
export function explainCost(before, now, cache, slack) {
  const { cached_tokens: cached, computed_tokens: computed, miss_reason: reason } = cache;
  if (!before) {
    const start = cached
      ? `Its first ${counted(cached, "token")} had been sent before, and came from the cache.`
      : "All of it was computed.";
    return (reason !== "rerendered" && IN_THE_CACHE[reason]) || `This is a new prompt. ${start}`;
  }
  const change = changeBetween(before, now);
  const loss = cached + slack < expected(before, now, change) ? FORGOTTEN : "";
  if (!change || reason === "disabled")
    return IN_THE_CACHE[reason] || loss || "Nothing earlier changed, so only the new end was computed.";
  if (computed <= 1)
    return `You ${change}, but this version had been sent before and was still cached, so it cost nothing.`;
  const besides = (reason !== "rerendered" && IN_THE_CACHE[reason]) || loss;
  return (
    `You ${change}. A token's keys and values depend on all the text before it, so a change spoils everything after it. ` +
    (besides && `That was not all. ${besides} `) +
    `In all, ${counted(computed, "token")} had to be computed, and the first token took ${whole(now.waitMs)} ms, against ${whole(before.waitMs)} ms last time.`
  );
}
