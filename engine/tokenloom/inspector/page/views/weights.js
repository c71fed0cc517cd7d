import { line, picture, scale, shape, words } from "../parts/drawing.js";
import { h, legend, note, offer, table } from "../parts/elements.js";
import { counted, percent, total, whole } from "../parts/text.js";

const LEFT = 58; // pixels, for the axis
const MOST_LEVELS = 64; // more lines than this would be a grey wash
const figure = (number) => (number ? number.toPrecision(3) : "0");
const codeBits = (form) => Math.log2(form.levels.length);
const groupSize = (form) => form.values.length / form.scales.length;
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
    const dots = (numbers, r, className) =>
      numbers.map((number, index) => shape("circle", { cx: x(index), cy: y(number), r, class: className }));
    return [
      ...(levels.length > MOST_LEVELS ? [] : levels).map((level) => line(LEFT, y(level), width, y(level), "grid")),
      ...[low, high].map((number) => words(LEFT - 6, y(number) + 4, figure(number), "end")),
      ...dots(original ?? [], 4.5, "ring"),
      ...dots(values, 2.5, "mark"),
    ];
  });
}

function summary(form, original) {
  const { values, format, bits } = form;
  const size =
    `In codes of ${codeBits(form)} bits (${format}), this row's ${whole(values.length)} weights take ${counted((values.length * bits) / 8, "byte")} ` +
    `of the engine's memory, with their scales. In 16 bits they would take ${whole(2 * values.length)}.`;
  if (!original) return `${size} The model's file has them rounded already, so what they were before can't be shown.`;
  const [error, own] = [original.map((weight, index) => weight - values[index]), original].map((each) =>
    total(each.map((n) => n * n)),
  );
  return `${size} The typical error is ${percent(own && Math.sqrt(error / own))} of the typical weight.`;
}

function group(form, wholeOriginal, start) {
  const size = groupSize(form);
  const number = Math.floor(start / size);
  const [values, codes, original] = [form.values, form.codes, wholeOriginal].map((all) =>
    all?.slice(number * size, (number + 1) * size),
  );
  const [step, minimum, bits] = [form.scales[number], form.minimums?.[number] ?? 0, codeBits(form)];
  const rule = `level × ${figure(step)}${form.minimums ? ` − ${figure(minimum)}` : ""}`;
  const rows = codes.map((code, index) => [
    number * size + index,
    ...(original ? [figure(original[index])] : []),
    code.toString(2).padStart(bits, "0"),
    form.levels[code],
    figure(values[index]),
  ]);
  return h(
    "div",
    "columns",
    h(
      "div",
      "",
      h("h3", "", `The chosen group in ${bits} bits`),
      note(
        `Its ${size} weights share one scale. A code picks one of ${form.levels.length} levels, and stands for ${rule}.`,
      ),
      closeUp(
        values,
        original,
        form.levels.map((level) => level * step - minimum),
      ),
      legend({ ...(original && { ring: "○ before rounding" }), mark: "● rounded" }),
    ),
    h("div", "tall codes", table(["Input", ...(original ? ["Before"] : []), "Code", "Level", "Rounded"], rows)),
  );
}

export default function (view) {
  const { form: controls, out } = view;
  let [matrices, shown] = [[], undefined];

  function show() {
    if (!shown) return;
    const { original, forms } = shown;
    const [own, coarser] = forms;
    controls.group.max = own.scales.length - 1;
    const start = controls.group.valueAsNumber * groupSize(own);
    const place = [largest([...own.values, ...(original ?? [])]), start, groupSize(own)];
    out.row.replaceChildren(
      ...(original ? [strip("The row before rounding", original, ...place)] : []),
      strip(`In the engine, in ${codeBits(own)} bits`, own.values, ...place),
    );
    out.forms.replaceChildren(h("p", "", summary(own, original)), group(own, original, start));
    if (coarser) {
      const why = "--quantize int4 has bits to spare, and gave this matrix more than 4. Here is what 4 would do. ";
      out.forms.append(h("p", "", why + summary(coarser, original)), group(coarser, original, start));
    }
    out.results.hidden = false;
  }

  /** Of a layer's matrices, one with the fewest bits is shown first. */
  function offerMatrices() {
    const own = matrices.flatMap((matrix, index) =>
      matrix.layer === Number(controls.layer.value) ? [{ ...matrix, index }] : [],
    );
    const coarsest = own.toSorted((a, b) => a.bits - b.bits)[0];
    offer(
      controls.matrix,
      own.map(({ index, name, format }) => [index, `${name} (${format})`]),
      coarsest.index,
    );
  }

  const load = view.task(
    async (server) => {
      [shown, out.results.hidden] = [undefined, true];
      if (!matrices.length) {
        ({ matrices } = await server.get("inspect/matrices"));
        const layers = [...new Set(matrices.map((matrix) => matrix.layer))];
        offer(
          controls.layer,
          layers.map((layer) => [layer, layer]),
          matrices.toSorted((a, b) => a.bits - b.bits)[0].layer,
        );
      }
      offerMatrices();
      const matrix = matrices[controls.matrix.value];
      controls.row.max = matrix.rows - 1;
      if (!controls.row.validity.valid)
        throw new Error(`This matrix has rows 0 to ${whole(matrix.rows - 1)}. Choose one of those.`);
      shown = await server.post("inspect/weights", {
        matrix: Number(controls.matrix.value),
        row: controls.row.valueAsNumber,
      });
      show();
    },
    { again: true },
  );

  controls.onsubmit = controls.layer.onchange = controls.matrix.onchange = controls.row.oninput = () => load();
  controls.group.oninput = show;
  view.onlyIf(({ name, rounded }) => {
    if (!rounded)
      return `${name} has no weights in 4-bit codes or their kin. Start the server with --quantize int4, or on a quantised GGUF file.`;
  });
  view.forEachModel(() => {
    matrices = [];
    load();
  });
}
