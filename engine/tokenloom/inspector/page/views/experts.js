import { model } from "../parts/connection.js";
import { line, picture, scale, shape, words } from "../parts/drawing.js";
import { bar, choices, h, note, offer } from "../parts/elements.js";
import { counted, ids, label, percent, rough, total } from "../parts/text.js";

const [LEFT, BELOW, ROW] = [34, 34, 12]; // pixels

function expertAxis(x, count, y) {
  const step = Math.ceil(count / 8);
  const ticks = Array.from({ length: Math.ceil(count / step) }, (_, index) =>
    words(x(index * step + 0.5), y + 14, index * step),
  );
  return [...ticks, words(x(count / 2), y + 30, "Expert")];
}

/** A row for each layer, with a mark on each expert that one token woke there. */
function path(layers, token, count, chosenLayer) {
  const bottom = ROW * layers.length;
  return picture("The experts that this token woke in each layer", bottom + BELOW, (width) => {
    const x = scale(0, count, LEFT, width);
    const rows = layers.flatMap(({ layer, experts, shares }, row) => {
      const [y, most] = [ROW * row, Math.max(...shares[token])];
      const band = shape("rect", {
        x: LEFT,
        y,
        width: width - LEFT,
        height: ROW - 1,
        class: layer === chosenLayer ? "band chosen" : "band",
      });
      const woken = experts[token].map((expert, rank) => {
        const size = { width: Math.max(x(1) - x(0) - 1, 2), height: ROW - 1 };
        const title = shape("title", {}, `Layer ${layer}, expert ${expert}: ${percent(shares[token][rank])}`);
        return shape(
          "rect",
          { x: x(expert), y, ...size, class: "mark", opacity: 0.3 + (0.7 * shares[token][rank]) / most },
          title,
        );
      });
      return [band, ...woken, row % 2 ? "" : words(LEFT - 6, y + ROW - 2, layer, "end")];
    });
    return [...rows, ...expertAxis(x, count, bottom)];
  });
}

function aboutShares(shares, { beside_dense: besideDense }) {
  return [
    "Each expert's result counts by its share.",
    Math.abs(total(shares) - 1) > 0.005 &&
      `In this model those needn't add up to 100%, and here they make ${percent(total(shares))}.`,
    besideDense && "Every token also goes through one MLP that all of them share.",
  ]
    .filter(Boolean)
    .join(" ");
}

function evenness({ layer, experts }, { count, chosen }) {
  const uses = Array.from({ length: count }, (_, expert) => experts.filter((own) => own.includes(expert)).length);
  const [most, even, bottom] = [Math.max(...uses), (experts.length * chosen) / count, 130];
  const byChance = count * (1 - (1 - chosen / count) ** experts.length);
  const chart = picture("How many tokens woke each expert", bottom + BELOW, (width) => {
    const [x, y] = [scale(0, count, LEFT, width), scale(0, most, bottom, 10)];
    const bars = uses.map((used, expert) => {
      const size = { width: Math.max(x(1) - x(0) - 1, 1), height: bottom - y(used) };
      return shape(
        "rect",
        { x: x(expert), y: y(used), ...size, class: "mark" },
        shape("title", {}, `Expert ${expert}: ${counted(used, "token")}`),
      );
    });
    const ticks = [0, most].map((used) => words(LEFT - 6, y(used) + 4, used, "end"));
    return [
      ...bars,
      ...ticks,
      line(LEFT, bottom, width, bottom, "grid"),
      line(LEFT, y(even), width, y(even), "guide"),
      ...expertAxis(x, count, bottom),
    ];
  });
  return [
    h("h3", "", `How evenly layer ${layer} uses them`),
    chart,
    note(
      `Each bar counts the tokens that woke an expert. The busiest had ${most}, and an even share, the dashed line, would be ${rough(even)}. ` +
        `One token wakes ${chosen} of ${count}. These ${experts.length} together woke ${uses.filter(Boolean).length}, where random choices ` +
        `would wake about ${Math.round(byChance)}, and a step must read every expert that is awake.`,
    ),
  ];
}

export default function (view) {
  const { form, out } = view;
  let seen, chosenToken;

  function show() {
    const { tokens, layers } = seen;
    const own = layers.find(({ layer }) => layer === Number(form.layer.value)) ?? layers[0];
    const sizes = model.layer_shapes[own.layer].experts;
    const content = (token, index) => [h("bdi", "", label(token)), h("small", "", own.experts[index].join(" "))];
    const buttons = choices(tokens, content, (token, index) => {
      chosenToken = index;
      const [name, shares] = [h("bdi", "", label(token)), own.shares[index]];
      out.shares.replaceChildren(
        h("h3", "", name, ` in layer ${own.layer}`),
        note(aboutShares(shares, sizes)),
        ...own.experts[index].map((expert, rank) => bar(`Expert ${expert}`, shares[rank], percent(shares[rank]))),
      );
      out.path.replaceChildren(
        h("h3", "", name.cloneNode(true), " in every layer"),
        note("A row is a layer, and a stronger mark is a larger share."),
        path(layers, index, sizes.count, own.layer),
      );
    });
    out.tokens.replaceChildren(...buttons);
    out.evenness.replaceChildren(...evenness(own, sizes));
    buttons[chosenToken].click();
    out.results.hidden = false;
  }

  function forget() {
    seen = undefined;
    out.results.hidden = true;
  }

  const look = view.task(async (server) => {
    forget();
    const tokens = await server.tokenise(form.text.value);
    seen = { tokens, ...(await server.post("inspect/experts", { tokens: ids(tokens) })) };
    chosenToken = tokens.length - 1;
    show();
  });

  form.onsubmit = () => look();
  form.layer.onchange = () => (seen ? show() : look());
  view.onlyIf(({ name, layer_shapes: layers }) => {
    if (!layers.some((layer) => layer.experts))
      return `${name} has no experts: every token goes through the same MLP in each layer.`;
  });
  view.forEachModel(({ layer_shapes: layers }) => {
    const routing = layers.flatMap((layer, number) => (layer.experts ? [[number, number]] : []));
    offer(form.layer, routing, routing[Math.floor(routing.length / 2)][0]);
    forget();
  });
}
