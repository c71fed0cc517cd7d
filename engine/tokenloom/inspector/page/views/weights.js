import { line, picture, scale, shape, words } from "../parts/drawing.js";
import { h, legend, note, offer, table } from "../parts/elements.js";
import { counted, percent, total, whole } from "../parts/text.js";

const LEFT = 58; // pixels, for the axis
const MOST_LEVELS = 64; // more lines than this would be a grey wash
const figure = (number) => (number ? number.toPrecision(3) : "0");
const codeBits = (matrix) => Math.log2(matrix.levels.length);
const largest = (numbers) => numbers.reduce((most, number) => Math.max(most, Math.abs(number)), 0);

function strip(title, numbers, reach, start, size) {
  const drawn = picture(title, 70, (width) => {
    const [x, y] = [scale(0, numbers.length, 0, width), scale(-reach, reach, 68, 2)];
    const sticks = numbers.map((number, index) => `M${x(index + 0.5).toFixed(1)} 35V${y(number).toFixed(1)}`).join("");
    const chosen = shape("rect", { x: x(start), y: 0, width: Math.max(x(size), 3), height: 70, class: "band chosen" });
    return [chosen, shape("path", { d: sticks, class: "sticks" })];
  });
  return h("div", "", h("h3", "", title), drawn);
}

function closeUp(values, original, levels) {
  const all = [...values, ...(original ?? []), ...levels];
  const [low, high] = [Math.min(...all), Math.max(...all)];
  return picture("One group's weights on the levels that its codes can stand for", 270, (width) => {
    const [x, y] = [scale(-0.5, values.length - 0.5, LEFT, width), scale(low, high, 260, 10)];
    const dots = (numbers, r, className) => numbers.map((number, index) => shape("circle", { cx: x(index), cy: y(number), r, class: className }));
    return [
      ...(levels.length > MOST_LEVELS ? [] : levels).map((level) => line(LEFT, y(level), width, y(level), "grid")),
      ...[low, (low + high) / 2, high].map((number) => words(LEFT - 6, y(number) + 4, figure(number), "end")),
      ...dots(original ?? [], 4.5, "ring"),
      ...dots(values, 2.5, "mark"),
    ];
  });
}

function summary(matrix, { original, values }) {
  const size = `This row's ${whole(values.length)} weights take ${counted((values.length * matrix.bits) / 8, "byte")} as ${matrix.format}, ` +
    `which is ${matrix.bits} bits each with the scales. In 16 bits they would take ${whole(2 * values.length)}.`;
  if (!original) return `${size} The model's file has them rounded already, so what they were before can't be shown.`;
  const [error, own] = [original.map((weight, index) => weight - values[index]), original].map((each) => total(each.map((n) => n * n)));
  return `${size} The typical error is ${percent(own && Math.sqrt(error / own))} of the typical weight.`;
}

function group(matrix, row, number, size) {
  const [values, codes, original] = [row.values, row.codes, row.original].map((all) => all?.slice(number * size, (number + 1) * size));
  const [step, minimum, bits] = [row.scales[number], row.minimums?.[number] ?? 0, codeBits(matrix)];
  const rule = `level × ${figure(step)}${row.minimums ? ` − ${figure(minimum)}` : ""}`;
  const rows = codes.map((code, index) => [
    number * size + index,
    ...(original ? [figure(original[index])] : []),
    code.toString(2).padStart(bits, "0"),
    matrix.levels[code],
    figure(values[index]),
  ]);
  return [
    h(
      "div",
      "",
      h("h3", "", `Group ${number}, close up`),
      note(`Its ${size} weights share one scale. A code of ${bits} bits picks one of ${matrix.levels.length} levels, and stands for ${rule}.`),
      closeUp(values, original, matrix.levels.map((level) => level * step - minimum)),
      legend({ ...(original && { ring: "○ before rounding" }), mark: "● in the engine" }),
    ),
    h("div", "tall", table(["Input", ...(original ? ["Before"] : []), "Code", "Level", "In the engine"], rows)),
  ];
}

export default function (view) {
  const { form, out } = view;
  let [matrices, shown] = [[], undefined];

  function show() {
    if (!shown) return;
    const { matrix, row } = shown;
    form.group.max = row.scales.length - 1;
    const [number, size] = [form.group.valueAsNumber, row.values.length / row.scales.length];
    const place = [largest([...row.values, ...(row.original ?? [])]), number * size, size];
    out.row.replaceChildren(
      ...(row.original ? [strip("The row before rounding", row.original, ...place)] : []),
      strip(`The row in the engine, in codes of ${codeBits(matrix)} bits`, row.values, ...place),
    );
    out.summary.textContent = summary(matrix, row);
    out.group.replaceChildren(...group(matrix, row, number, size));
    out.results.hidden = false;
  }

  /** Of a layer's matrices, one with the fewest bits is shown first. */
  function offerMatrices() {
    const own = matrices.flatMap((matrix, index) => (matrix.layer === Number(form.layer.value) ? [{ ...matrix, index }] : []));
    const coarsest = own.toSorted((a, b) => a.bits - b.bits)[0];
    offer(form.matrix, own.map(({ index, name, format }) => [index, `${name} (${format})`]), coarsest.index);
  }

  const load = view.task(async (server) => {
    [shown, out.results.hidden] = [undefined, true];
    if (!matrices.length) {
      ({ matrices } = await server.get("inspect/matrices"));
      const layers = [...new Set(matrices.map((matrix) => matrix.layer))];
      offer(form.layer, layers.map((layer) => [layer, layer]), matrices.toSorted((a, b) => a.bits - b.bits)[0].layer);
    }
    offerMatrices();
    const matrix = matrices[form.matrix.value];
    form.row.max = matrix.rows - 1;
    if (!form.row.validity.valid) throw new Error(`This matrix has rows 0 to ${whole(matrix.rows - 1)}. Choose one of those.`);
    shown = { matrix, row: await server.post("inspect/weights", { matrix: Number(form.matrix.value), row: form.row.valueAsNumber }) };
    show();
  }, { again: true });

  form.onsubmit = form.layer.onchange = form.matrix.onchange = form.row.oninput = () => load();
  form.group.oninput = show;
  view.onlyIf(({ name, rounded }) => {
    if (!rounded) return `${name} has no weights in 4-bit codes or their kin. Start the server with --quantize int4, or on a quantised GGUF file.`;
  });
  view.forEachModel(() => {
    matrices = [];
    load();
  });
}
