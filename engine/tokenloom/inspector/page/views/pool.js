// The live half of the KV cache view: the pool's blocks, what was evicted, and each step's batch.

import { model, pause } from "../parts/connection.js";
import { h, legend, note } from "../parts/elements.js";
import { Server } from "../parts/server.js";
import { counted, whole } from "../parts/text.js";

const STATES = {
  f: { sign: "", name: "free" },
  u: { sign: "U", name: "in use" },
  s: { sign: "S", name: "shared" },
  c: { sign: "C", name: "cached" },
  k: { sign: "◆", name: "in snapshots" },
  e: { sign: "✕", name: "just evicted" },
};
const [MOST_CELLS, POLL_MS, MARKED_SECONDS] = [2048, 250, 4];

/** An evicted block is taken again at once, so it is marked for a few seconds whatever it now holds. */
function cellsOf({ blocks, snapshot_pages: inSnapshots, evictions }) {
  const cells = [...blocks];
  for (const page of inSnapshots) if (cells[page] === "c") cells[page] = "k";
  for (const { pages, seconds_ago: ago } of evictions)
    if (ago < MARKED_SECONDS) for (const page of pages) cells[page] = "e";
  return cells;
}

function evictionNews(evictions) {
  if (!evictions.length)
    return "No evictions in the last minute. When no block is free, the engine evicts what is least likely to be needed, which is mostly what has gone unused longest.";
  const counts = [...Map.groupBy(evictions, (each) => each.what)].map(([what, own]) => counted(own.length, what));
  return (
    `Evicted in the last minute, to make room: ${counts.join(" and ")}, the latest ${whole(evictions.at(-1).seconds_ago)} s ago. ` +
    "A prompt that needs them again must compute them again."
  );
}

function showPool(out, pool) {
  const cells = cellsOf(pool);
  const kinds = Object.entries(STATES).filter(([state]) => state !== "k" || model?.snapshots);
  const counts = kinds.map(([state, { sign, name }]) => [
    state,
    `${sign} ${whole(cells.filter((cell) => cell === state).length)} ${name}`,
  ]);
  const remarks = [
    cells.length
      ? `A block holds ${pool.block_size} tokens.`
      : "The model isn't loaded just now. Any request will load it.",
    model?.snapshots && `Each of this model's ${model.snapshots} takes several.`,
    "Blocks of other keys and salts look free.",
    cells.length > MOST_CELLS && `The first ${whole(MOST_CELLS)} are shown.`,
  ];
  out.legend.replaceChildren(legend(Object.fromEntries(counts)), note(remarks.filter(Boolean).join(" ")));
  out.evictions.textContent = evictionNews(pool.evictions);
  out.pool.ariaLabel = counts.map(([, text]) => text).join(", ");
  cells.length = Math.min(cells.length, MOST_CELLS);
  while (out.pool.children.length > cells.length) out.pool.lastChild.remove();
  cells.forEach((state, page) => {
    const cell = out.pool.children[page] ?? out.pool.appendChild(h("span", ""));
    if (cell.className !== state) Object.assign(cell, { className: state, textContent: STATES[state].sign });
  });
}

function showBatches(out, batches) {
  const part = ({ request, start, stop, decoding }) =>
    h("span", decoding ? "decoding" : "computed", `#${request} ${decoding ? "+" : "reads "}${stop - start}`);
  const rows = batches.map((batch) => h("div", "batch", h("span", "", `${whole(batch[0].ms)} ms`), ...batch.map(part)));
  const hint =
    "No step has run while this view was open. Send four requests at once, or use the server from elsewhere.";
  out.batches.replaceChildren(...(rows.length ? rows : [note(hint)]));
}

export async function watchPool(view) {
  for (let shown; ; await pause(POLL_MS)) {
    if (!view.shown || document.hidden) continue;
    const pool = await new Server().get("inspect/pool").catch(() => null); // the top of the page says why
    view.out.live.inert = !pool;
    if (!pool || JSON.stringify([pool, model]) === shown) continue;
    shown = JSON.stringify([pool, model]);
    showPool(view.out, pool);
    showBatches(view.out, pool.batches);
  }
}
