import { line, picture, scale, shape, words } from "../parts/drawing.js";
import { h, legend, note, table } from "../parts/elements.js";
import { counted, rough, total, whole } from "../parts/text.js";

const KINDS = {
  decode: { sign: "●", name: "One request decoding", brief: "Decoding" },
  guess: { sign: "▲", name: "One request checking guesses", brief: "Guessing" },
  batch: { sign: "■", name: "Requests decoding together", brief: "Batch" },
  prefill: { sign: "◆", name: "Reading a prompt (prefill)", brief: "Prefill" },
};
const MARKS = {
  decode: "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0 -10 0",
  guess: "M0 -7L6 5H-6Z",
  batch: "M-4.5 -4.5h9v9h-9Z",
  prefill: "M0 -7L6 0L0 7L-6 0Z",
};
const [HEIGHT, LEFT, BELOW, ABOVE] = [380, 46, 44, 26]; // pixels
const intensity = (step) => step.flop / step.bytes;
const speed = (step) => step.flop / step.seconds;

/** An axis on which equal steps are equal factors, with ticks at 1, 3, 10, 30 and so on. */
function logAxis(low, high, start, end) {
  const linear = scale(Math.log(low), Math.log(high), start, end);
  const ticks = Array.from({ length: 40 }, (_, index) => (index % 2 ? 3 : 1) * 10 ** (Math.floor(index / 2) - 3));
  return Object.assign((number) => linear(Math.log(number)), {
    ticks: ticks.filter((tick) => low <= tick && tick <= high),
  });
}

function roofline({ bytes_a_second: reading, flop_a_second: arithmetic, steps }) {
  const ridge = arithmetic / reading;
  const [least, most] = [
    Math.min(ridge / 4, ...steps.map(intensity)) / 2,
    Math.max(ridge * 4, ...steps.map(intensity)) * 2,
  ];
  const [slowest, fastest] = [
    Math.min(least * reading, ...steps.map(speed)) / 1.3,
    Math.max(arithmetic, ...steps.map(speed)) * 1.6,
  ];
  return picture(
    "This machine's roofline, with the engine's steps on it. The table below has the figures.",
    HEIGHT,
    (width) => {
      const bottom = HEIGHT - BELOW;
      const [x, giga] = [logAxis(least, most, LEFT, width - 10), logAxis(slowest / 1e9, fastest / 1e9, bottom, ABOVE)];
      const y = (flop) => giga(flop / 1e9);
      const [foot, corner] = [
        [x(least), y(least * reading)],
        [x(ridge), y(arithmetic)],
      ];
      const slope = (Math.atan2(corner[1] - foot[1], corner[0] - foot[0]) * 180) / Math.PI;
      const along = `translate(${(foot[0] + corner[0]) / 2} ${(foot[1] + corner[1]) / 2}) rotate(${slope})`;
      const marks = steps.map((step) => {
        const title = shape(
          "title",
          {},
          `${KINDS[step.kind].name}: ${counted(step.tokens, "token")} in ${rough(1000 * step.seconds)} ms`,
        );
        return shape(
          "path",
          {
            d: MARKS[step.kind],
            transform: `translate(${x(intensity(step))} ${y(speed(step))})`,
            class: `step ${step.kind}-step`,
          },
          title,
        );
      });
      return [
        ...x.ticks.flatMap((tick) => [
          line(x(tick), ABOVE, x(tick), bottom, "grid"),
          words(x(tick), bottom + 16, rough(tick)),
        ]),
        ...giga.ticks.flatMap((tick) => [
          line(LEFT, giga(tick), width - 10, giga(tick), "grid"),
          words(LEFT - 5, giga(tick) + 4, rough(tick), "end"),
        ]),
        line(corner[0], corner[1], corner[0], bottom, "guide"),
        line(...foot, ...corner, "roof"),
        line(...corner, width - 10, corner[1], "roof"),
        words(0, -14, `Memory: ${rough(reading / 1e9)} GB/s`, "middle", { transform: along, class: "strong" }),
        words(width - 10, corner[1] - 12, `Arithmetic: ${rough(arithmetic / 1e9)} GFLOP/s`, "end", { class: "strong" }),
        words(corner[0] - 6, bottom - 22, "waits for", "end"),
        words(corner[0] - 6, bottom - 8, "memory", "end"),
        words(corner[0] + 6, bottom - 22, "waits for", "start"),
        words(corner[0] + 6, bottom - 8, "arithmetic", "start"),
        words(0, 12, "Billions of operations a second (GFLOP/s)", "start"),
        words((LEFT + width) / 2, HEIGHT - 6, "Operations for each byte that is read"),
        ...marks,
      ];
    },
  );
}

/** The median step of each kind and size. */
function typicalSteps(steps) {
  const groups = Map.groupBy(steps, (step) =>
    step.kind === "prefill" ? step.kind : `${step.kind} ${step.tokens}`,
  ).values();
  const medians = [...groups].map((own) => own.toSorted((a, b) => speed(a) - speed(b))[Math.floor(own.length / 2)]);
  const order = Object.keys(KINDS);
  return medians.sort((a, b) => order.indexOf(a.kind) - order.indexOf(b.kind) || a.tokens - b.tokens);
}

function row(step, { bytes_a_second: reading, flop_a_second: arithmetic }) {
  const [forMemory, forArithmetic] = [step.bytes / reading, step.flop / arithmetic];
  const limit = `${forMemory > forArithmetic ? "memory" : "arithmetic"}, ${whole((100 * Math.max(forMemory, forArithmetic)) / step.seconds)}%`;
  return [KINDS[step.kind].brief, step.tokens, rough(1000 * step.seconds), rough(step.tokens / step.seconds), limit];
}

function moral(steps) {
  const [decode, prefill] = ["decode", "prefill"].map((kind) => steps.filter((step) => step.kind === kind));
  if (!decode.length || !prefill.length) return "";
  const msEach = (own) => (1000 * total(own.map((step) => step.seconds))) / total(own.map((step) => step.tokens));
  return (
    `A token of a reply took ${rough(msEach(decode))} ms, since ${rough(decode[0].bytes / 1e6)} MB were read for it alone. That sets the tokens a second. ` +
    `A token of a prompt took ${rough(msEach(prefill))} ms, since ${prefill[0].tokens} of them shared one reading. That, times the tokens which aren't cached, sets the time to the first token.`
  );
}

export default function (view) {
  const { form, out } = view;
  const measure = view.task(async (server) => {
    const measured = await server.post("inspect/roofline", {});
    const { device, steps, cautions } = measured;
    const kinds = Object.entries(KINDS).filter(([kind]) => steps.some((step) => step.kind === kind));
    out.result.replaceChildren(
      ...cautions.map((caution) => h("p", "caution", caution)),
      h("h3", "", `${counted(steps.length, "real step")} on ${device}`),
      roofline(measured),
      legend(Object.fromEntries(kinds.map(([kind, { sign, name }]) => [`${kind}-step`, `${sign} ${name}`]))),
      h("p", "", moral(steps)),
      table(
        ["A typical step", "Tokens", "ms", "Tokens a second", "Its limit, and the share reached"],
        typicalSteps(steps).map((step) => row(step, measured)),
      ),
      note(
        "Times and limits are measured. Bytes and operations are counted from the model's shape. A guess counts as a token here, right or wrong.",
      ),
    );
  });
  form.onsubmit = () => measure();
  view.forEachModel(() => out.result.replaceChildren());
}
