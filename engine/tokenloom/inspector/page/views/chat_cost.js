// Says in a sentence what a prompt cost, and why.
//
// The server must guess which conversation a request belongs to, and a class sends many that are alike. The page knows
// what its own user changed. So it takes from the server only the reasons that lie in the cache itself.

import { counted, whole } from "../parts/text.js";

const NEAR = 16; // a template may write so many tokens at a prompt's end in another way next time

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
  const same = (message, index) => index >= now.messages.length || JSON.stringify(message) === JSON.stringify(now.messages[index]);
  const changed = before.messages.findIndex((message, index) => !same(message, index));
  if (changed >= 0) return `changed the conversation at message ${changed + 1}`;
  return before.think === now.think ? "" : "switched thinking on or off";
}

/** `before` is the last request that was answered, with its reply and its figures. */
export function explainCost(before, now, cache, waitMs) {
  const { cached_tokens: cached, computed_tokens: computed, miss_reason: reason } = cache;
  const [change, own] = [before && changeBetween(before, now), IN_THE_CACHE[reason]];
  if (change && computed <= 1) return `You ${change}, but this version had been sent before and was still cached, so it cost nothing.`;
  if (change && reason !== "disabled") {
    return (
      `You ${change}. A token's keys and values depend on all the text before it, so a change spoils everything after it: ` +
      `${counted(computed, "token")} had to be computed, and the first token took ${whole(waitMs)} ms, against ${whole(before.waitMs)} ms last time.` +
      (own && reason !== "rerendered" ? ` ${own}` : "")
    );
  }
  if (own && (before || reason !== "rerendered")) return own;
  if (!before) {
    const start = cached ? `Its first ${counted(cached, "token")} had been sent before, and came from the cache.` : "All of it was computed.";
    return `This is a new prompt. ${start}`;
  }
  if (cached < before.promptTokens - NEAR) return "The server no longer had this conversation, as after a restart or with another model, so it was computed again.";
  return "Nothing earlier changed, so only the new end was computed.";
}
