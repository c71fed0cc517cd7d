import { action, bar, choices, h, visible } from "./parts.js";
import { call, tokenise } from "./server.js";

export default function (section, out) {
  const [split, sum] = section.querySelectorAll("form");
  const ids = (tokens) => tokens.map((token) => token.id);

  async function showNearest(plus, minus) {
    const { tokens, cosines } = await call("inspect/neighbours", { plus: ids(plus), minus: ids(minus) });
    const terms = [plus.map(visible).join(" + "), ...minus.map(visible)].join(" − ");
    out.near.replaceChildren(
      h("p", "note", `Nearest to ${terms}, by cosine`),
      ...tokens.map((token, index) => bar(visible(token), cosines[index], cosines[index].toFixed(3))),
    );
  }

  const choose = action(section, (token) => showNearest([token], []));
  const lines = (token) => [visible(token), h("small", "", `id ${token.id}`), h("small", "", token.bytes)];
  split.oninput = action(section, async () => {
    out.pieces.replaceChildren(...choices(await tokenise(split.text.value), lines, choose));
  });
  sum.onsubmit = action(section, async () => {
    const opening = (await tokenise("")).length; // some models start every text with a token of their own
    const word = async (input) => (input.value.trim() ? (await tokenise(` ${input.value.trim()}`)).slice(opening) : []);
    const [a, b, c] = await Promise.all([sum.a, sum.b, sum.c].map(word));
    await showNearest([...a, ...c], b);
  });
  split.oninput();
}
