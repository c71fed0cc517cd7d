import { model } from "../parts/connection.js";
import { choices, h, note, offer } from "../parts/elements.js";
import { counted, ids, label, percent, total } from "../parts/text.js";

const RECURRENT =
  "This layer has no attention: it reads a state that sums up all earlier tokens. Choose another layer.";

function layerName({ attention }, number) {
  if (!attention) return `${number}: a state`;
  return attention.window ? `${number}: a window` : `${number}`;
}

function remarks({ window, sinks }) {
  return [
    window &&
      note(`This layer has a window: a token sees only the latest ${counted(window, "token")}, itself among them.`),
    sinks && note("Each head here also has a sink, which stands for no token. What goes to it is read from nowhere."),
  ].filter(Boolean);
}

function cell(text, weight) {
  const element = h("span", "weight", h("bdi", "", text), h("small", "", percent(weight)));
  element.style.setProperty("--weight", weight);
  return element;
}

function head(number, weights, tokens, { window, sinks }) {
  const cells = tokens.map((token, index) => {
    if (window && index < tokens.length - window)
      return h("span", "weight unseen", h("bdi", "", label(token)), h("small", "", "unseen"));
    return cell(label(token), weights[index] || Number.MIN_VALUE); // a softmax never gives 0, though rounding may
  });
  const sink = sinks && cell("(sink)", Math.max(1 - total(weights), Number.MIN_VALUE));
  return h("div", "card", h("h3", "", `Head ${number}`), h("div", "pieces", ...cells, sink));
}

export default function (view) {
  const { form, out } = view;
  let [lookedAt, chosen] = [undefined, 0];

  const look = view.task(
    async (server) => {
      const [text, layer] = [form.text.value, Number(form.layer.value)];
      for (const each of [out.tokens, out.remarks, out.heads]) each.replaceChildren();
      const tokens = await server.tokenise(text);
      const { heads } = await server.post("inspect/attention", { tokens: ids(tokens), layer });
      const { attention } = model.layer_shapes[layer];
      if (text !== lookedAt) [lookedAt, chosen] = [text, tokens.length - 1];
      const buttons = choices(
        tokens,
        (token) => [h("bdi", "", label(token))],
        (_, index) => {
          chosen = index;
          out.heads.replaceChildren(
            ...heads.map((rows, number) => head(number, rows[index], tokens.slice(0, index + 1), attention)),
          );
        },
      );
      out.tokens.replaceChildren(...buttons);
      out.remarks.replaceChildren(...(attention ? remarks(attention) : [note(RECURRENT)]));
      buttons[chosen].click();
    },
    { again: true },
  );

  form.onsubmit = form.layer.onchange = () => look();
  view.forEachModel(({ layer_shapes: layers, most_tokens: most }) => {
    const attending = layers.flatMap((layer, number) => (layer.attention ? [number] : []));
    offer(
      form.layer,
      layers.map((layer, number) => [number, layerName(layer, number)]),
      attending[Math.floor(attending.length / 3)] ?? 0,
    );
    for (const each of [out.tokens, out.remarks, out.heads]) each.replaceChildren();
    out.limit.textContent = most;
    lookedAt = undefined;
  });
}
