import { h, note, sized, table } from "../parts/elements.js";
import { Server } from "../parts/server.js";
import { counted, ids, label, total, whole } from "../parts/text.js";
import { watchPool } from "./pool.js";

const OPENING =
  "The lighthouse keeper kept a log of every ship that passed. Each evening he climbed the hundred steps, lit the " +
  "lamp, wound the clockwork that turned the lens, and wrote down the weather, the wind and the state of the sea. " +
  "In forty years he had never missed a night, and the books filled three shelves of the little room below the lamp.";
const ENDINGS = [" One night,", " His daughter", " In winter,", " The last page"];
const [TIMED_TOKENS, CROWD_TOKENS] = [8, 36];
const SOON_FULL = 256; // blocks

const unseenOpening = () => `Log ${Math.floor(1e6 * Math.random())}. ${OPENING}`;

/** Under a salt of its own a request finds nothing in the cache. It is erased afterwards, even if it is stopped. */
async function cold(send) {
  const cache_salt = String(Math.random());
  try {
    return await send({ cache_salt });
  } finally {
    new Server().post("v1/cache", { cache_salt }, "DELETE").catch(() => {});
  }
}

/** For each token of a reply: how many tokens were computed to get it, and how long that took. */
async function timeBothWays(server) {
  const traced = await cold((salt) =>
    server.trace({ prompt: OPENING, max_tokens: TIMED_TOKENS, ignore_eos: true, speculate: false, ...salt }),
  );
  const [rows, text] = [[], ids(traced.prompt)];
  let kept = { work: 0, ms: 0 };
  for (const {
    start,
    stop,
    ms,
    tokens: [token],
  } of traced.steps) {
    kept = { work: kept.work + stop - start, ms: kept.ms + ms };
    if (!token) continue;
    const { timings, prefix_cache: cache } = await cold((salt) =>
      server.post("v1/completions", { prompt: text, max_tokens: 1, ...salt }),
    );
    rows.push({ token, kept, without: { work: cache.computed_tokens, ms: timings.ttft_ms - timings.queue_ms } });
    text.push(token.id);
    kept = { work: 0, ms: 0 };
  }
  return { rows, promptTokens: traced.prompt.length };
}

function comparison({ rows, promptTokens }) {
  const slowest = Math.max(...rows.flatMap((row) => [row.kept.ms, row.without.ms]));
  const column = (title, way) => {
    const sum = (figure) => total(rows.map((row) => row[way][figure]));
    const lines = rows.map((row) => [
      h("bdi", "", label(row.token)),
      row[way].work,
      whole(row[way].ms),
      sized("fill", row[way].ms / slowest),
    ]);
    const heading = h("h3", "", `${title}: ${counted(sum("work"), "token")}, ${whole(sum("ms"))} ms`);
    return h("div", "timed", heading, table(["New token", "Tokens computed", "ms", ""], lines));
  };
  return [
    note(`Both continue this prompt of ${counted(promptTokens, "token")}:`),
    h("p", "text", OPENING),
    h("div", "columns", column("With the cache", "kept"), column("Without", "without")),
  ];
}

/** Sends texts that begin differently, until they have taken as many blocks as the pool has. */
async function fillPool(server, progress) {
  await server.get("inspect/model"); // which loads the model if need be
  const { blocks, block_size: size } = await server.get("inspect/pool");
  const hint =
    blocks.length > SOON_FULL
      ? " That takes a while. A server started with --kv-cache-tokens 2048 has only 64 blocks."
      : "";
  try {
    for (let taken = 0; taken <= blocks.length;) {
      progress.textContent = `Sending new texts, so far for ${whole(taken)} of the pool's ${counted(blocks.length, "block")}.${hint}`;
      const { usage, prefix_cache: cache } = await server.post("v1/completions", {
        prompt: unseenOpening(),
        max_tokens: 1,
      });
      if (cache.miss_reason === "disabled")
        throw new Error("This server's prefix cache is turned off, so its pool keeps nothing to evict.");
      taken += Math.ceil(usage.prompt_tokens / size);
    }
  } finally {
    progress.textContent = "";
  }
  if (!(await server.get("inspect/pool")).evictions.length) {
    throw new Error(
      "Nothing of yours was evicted. The texts may have expired first, or gone to other replicas. Fill the pool again.",
    );
  }
}

function sendCrowd(server) {
  const prompt = unseenOpening();
  return Promise.all(
    ENDINGS.map((end, index) =>
      server.trace({ prompt: prompt + end, max_tokens: CROWD_TOKENS + 4 * index, ignore_eos: true }),
    ),
  );
}

export default function (view) {
  const { form, out } = view;
  const race = view.task(
    async (server) => {
      out.race.replaceChildren(...comparison(await timeBothWays(server)));
      out.race.scrollIntoView({ block: "nearest" });
    },
    { ownPrompt: true },
  );
  const crowd = view.task(sendCrowd, { ownPrompt: true });
  const fill = view.task((server) => fillPool(server, out.filling), { ownPrompt: true });
  form.race.onclick = () => race();
  form.crowd.onclick = () => crowd();
  form.fill.onclick = () => fill();
  view.forEachModel(() => out.race.replaceChildren());
  watchPool(view);
}
