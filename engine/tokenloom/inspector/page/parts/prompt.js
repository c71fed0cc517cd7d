// Shows a prompt as the cache saw it: what was found, what was computed, and where there are snapshots.

import { h, legend, note, sized } from "./elements.js";
import { counted, ids, speller, whole } from "./text.js";

const PLACES = {
  setup: "the end of the system prompt",
  latest: "where the next turn is likeliest to depart",
  recent: "a recent message's edge",
  edge: "a message's edge",
  fork: "where two prompts parted",
  interval: "a regular interval",
  reply: "the end of a reply",
  trailing: "a reply in progress",
};

/** Plain data, so that a chat can keep it. The text is cut at each snapshot, and where the cached part ends. */
export async function accountFor(server, model, tokens, { cached_tokens: cached, computed_tokens: computed }) {
  const { snapshots } = model.snapshots
    ? await server.post("inspect/snapshots", { tokens: ids(tokens) })
    : { snapshots: [] };
  const ends = [...new Set([cached, ...snapshots.map((each) => each.position), tokens.length])].sort((a, b) => a - b);
  const spell = speller();
  const pieces = ends.map((end, index) => ({ end, text: spell(tokens.slice(ends[index - 1] ?? 0, end)) }));
  return { cached, computed, pieces, snapshots, memory: model.snapshots };
}

function resumption({ cached, snapshots, memory }) {
  const why = memory === "states" ? "A state can't be rewound" : "Layers with a window forget what has left it";
  if (!cached)
    return `${why}, so the engine keeps snapshots to go on from. This prompt found none, and started from nothing.`;
  const found = snapshots.find((each) => each.position === cached);
  if (found) return `${why}, so this prompt resumed from the snapshot after token ${whole(cached)}.`;
  if (memory === "states")
    return `This prompt resumed after token ${whole(cached)}, from a snapshot that has since left the pool.`;
  return `This prompt resumed after token ${whole(cached)}, whose window was still at hand.`;
}

function mark({ position, kind }, cached) {
  const element = h("span", position === cached ? "snapshot resumed" : "snapshot");
  element.dataset.position = position;
  element.title = `A snapshot after token ${whole(position)}: ${PLACES[kind]}`;
  return element;
}

export function costMeter({ cached, computed }) {
  const parts = Object.entries({ cached, computed }).filter(([, count]) => count);
  return [
    h("div", "meter", ...parts.map(([name, count]) => sized(name, count / (cached + computed)))),
    legend({ cached: `${whole(cached)} cached`, computed: `${whole(computed)} computed` }),
  ];
}

export function promptText(account) {
  const { cached, pieces, snapshots, memory } = account;
  const spans = pieces.flatMap(({ end, text }) => [
    text && h("span", end <= cached ? "cached" : "computed", text),
    ...snapshots.filter((each) => each.position === end).map((each) => mark(each, cached)),
  ]);
  const box = h("div", "text from-end", h("div", "", ...spans));
  box.tabIndex = 0;
  if (!memory) return [box];
  const places = snapshots.map(({ position, kind }) => `${whole(position)} (${PLACES[kind]})`);
  const kept = `The pool has ${counted(places.length, "snapshot")} along it${places.length ? `, marked ◆, after tokens ${places.join(", ")}` : ""}.`;
  return [box, note(`${resumption(account)} ${kept}`)];
}
