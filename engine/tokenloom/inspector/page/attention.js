import { action, choices, h, visible } from "./parts.js";
import { call, tokenise } from "./server.js";

const RECURRENT = "This layer has no attention: it reads a state that sums up all earlier tokens. Choose another layer.";

export default function (section, out, model) {
  const form = section.querySelector("form");
  let [text, chosen] = [undefined, 0];

  function head(weights, number, tokens) {
    const cells = tokens.slice(0, chosen + 1).map((token, index) => {
      const cell = h("span", "weight", visible(token), h("small", "", `${Math.round(100 * weights[index])}%`));
      cell.style.setProperty("--weight", weights[index]);
      return cell;
    });
    return h("div", "card", h("h3", "", `Head ${number}`), h("div", "pieces", ...cells));
  }

  form.onsubmit = form.layer.onchange = action(section, async () => {
    const tokens = await tokenise(form.text.value);
    const body = { tokens: tokens.map((token) => token.id), layer: Number(form.layer.value) };
    const { heads } = await call("inspect/attention", body);
    if (text !== form.text.value) [text, chosen] = [form.text.value, tokens.length - 1];
    const buttons = choices(tokens, (token) => [visible(token)], (_, index) => {
      chosen = index;
      const cards = heads.map((rows, number) => head(rows[chosen], number, tokens));
      out.heads.replaceChildren(...(cards.length ? cards : [h("p", "note", RECURRENT)]));
    });
    out.tokens.replaceChildren(...buttons);
    buttons[chosen].click();
  });
  form.layer.append(...Array.from({ length: model.layers }, (_, layer) => new Option(layer)));
  form.layer.value = Math.floor(model.layers / 3);
  out.limit.textContent = model.most_tokens;
}
