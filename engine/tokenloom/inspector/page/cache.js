import { action, bar, h, report, visible } from "./parts.js";
import { call, trace } from "./server.js";

const OPENING =
  "The lighthouse keeper kept a log of every ship that passed. Each evening he climbed the hundred steps, lit the " +
  "lamp, wound the clockwork that turned the lens, and wrote down the weather, the wind and the state of the sea. " +
  "In forty years he had never missed a night, and the books filled three shelves of the little room below the lamp.";
const ENDINGS = [" One night,", " His daughter", " In winter,", " The last page"];
const STATES = { f: "free", u: "in use", s: "shared", c: "cached" };
const [TIMED_TOKENS, MOST_BLOCKS, POLL_MS] = [8, 2048, 250];

/** Under a salt of its own a request finds nothing in the cache. It is erased afterwards. */
async function cold(path, body) {
  const cache_salt = String(Math.random());
  const reply = await (path ? call(path, { ...body, cache_salt }) : trace({ ...body, cache_salt }));
  await call("v1/cache", { cache_salt }, { method: "DELETE" });
  return reply;
}

export default function (section, out) {
  section.querySelector("[name=race]").onclick = action(section, async () => {
    const traced = await cold(null, { prompt: OPENING, max_tokens: TIMED_TOKENS, ignore_eos: true, speculate: false });
    const [kept, without, text] = [[], [], traced.prompt.map((token) => token.id)];
    let run = { work: 0, ms: 0 };
    for (const step of traced.steps) {
      run = { work: run.work + step.stop - step.start, ms: run.ms + step.ms, token: step.tokens[0] };
      if (!run.token) continue;
      const { timings, prefix_cache } = await cold("v1/completions", { prompt: text, max_tokens: 1 });
      kept.push(run);
      without.push({ token: run.token, work: prefix_cache.computed_tokens, ms: timings.ttft_ms - timings.queue_ms });
      text.push(run.token.id);
      run = { work: 0, ms: 0 };
    }
    const slowest = Math.max(...[...kept, ...without].map((each) => each.ms));
    const column = (title, runs) => {
      const sum = (key) => Math.round(runs.reduce((total, each) => total + each[key], 0));
      const bars = runs.map(({ token, work, ms }) => bar(`${String(work).padStart(3)} ${visible(token)}`, ms / slowest, `${ms.toFixed(0)} ms`));
      const note = h("p", "note", "For each token: the tokens computed to get it, and the time.");
      return h("div", "", h("h3", "", `${title}: ${sum("work")} tokens, ${sum("ms")} ms`), note, ...bars);
    };
    out.race.replaceChildren(column("With the cache", kept), column("Without", without));
  });

  section.querySelector("[name=crowd]").onclick = action(section, async () => {
    const prompt = `Year ${Math.floor(1000 + 900 * Math.random())}. ${OPENING}`;
    await Promise.all(ENDINGS.map((ending, index) => trace({ prompt: prompt + ending, max_tokens: 36 + 4 * index, ignore_eos: true })));
  });

  function showPool(blocks, size) {
    const counts = Object.entries(STATES).map(([state, name]) => [state, `${blocks.split(state).length - 1} ${name}`]);
    const shown = blocks.length > MOST_BLOCKS ? ` The first ${MOST_BLOCKS} are shown.` : "";
    out.legend.replaceChildren(
      ...counts.map(([state, text]) => h("span", state, state === "f" ? text : `${state.toUpperCase()}: ${text}`)),
      h("small", "", `A block holds ${size} tokens. A state or a window takes several. Other callers' blocks look free.${shown}`),
    );
    out.pool.ariaLabel = counts.map(([, text]) => text).join(", ");
    [...blocks.slice(0, MOST_BLOCKS)].forEach((state, block) => {
      const cell = out.pool.children[block] ?? out.pool.appendChild(h("span", ""));
      if (cell.className !== state) Object.assign(cell, { className: state, textContent: state === "f" ? "\u00a0" : state.toUpperCase() });
    });
  }

  function showBatches(batches) {
    const part = ({ request, start, stop, decoding }) => h("span", decoding ? "cached" : "computed", `#${request} ${decoding ? "+" : "reads "}${stop - start}`);
    const rows = batches.map((batch) => h("div", "batch", h("span", "", `${batch[0].ms.toFixed(0)} ms`), ...batch.map(part)));
    out.batches.replaceChildren(h("p", "note", "A row is one run of the model: each request, and how many of its tokens were computed."), ...rows);
  }

  async function poll() {
    if (!section.hidden && !document.hidden) {
      const { blocks, block_size, batches } = await call("inspect/pool");
      showPool(blocks, block_size);
      showBatches(batches);
    }
  }
  const again = () => poll().catch(report).finally(() => setTimeout(again, POLL_MS));
  setTimeout(again);
}
