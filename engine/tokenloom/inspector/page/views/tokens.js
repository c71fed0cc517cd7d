import { bar, choices, h, note } from "../parts/elements.js";
import { counted, ids, label } from "../parts/text.js";

export default function (view) {
  const { out, form } = view;
  const box = view.section.querySelector("textarea");

  /** `terms` gives the tokens to add, and those to take away. */
  const showNearest = view.task(
    async (server, terms) => {
      out.near.replaceChildren();
      const [plus, minus] = await terms(server);
      const { tokens, cosines } = await server.post("inspect/neighbours", { plus: ids(plus), minus: ids(minus) });
      const sum = [plus.map(label).join(" + "), ...minus.map(label)].join(" − ");
      const bars = tokens.map((token, index) => bar(label(token), cosines[index], cosines[index].toFixed(3)));
      out.near.replaceChildren(note("Nearest to ", h("bdi", "", sum), ", by cosine"), ...bars);
      out.near.scrollIntoView({ block: "nearest" });
    },
    { again: true },
  );

  const split = view.task(
    async (server) => {
      out.count.textContent = "";
      out.pieces.inert = true;
      const tokens = await server.tokenise(box.value);
      const lines = (token) => [
        h("bdi", "", label(token)),
        h("small", "", `id ${token.id}`),
        h("small", "", token.bytes),
      ];
      out.pieces.replaceChildren(...choices(tokens, lines, (token) => showNearest(() => [[token], []])));
      out.pieces.inert = false;
      out.count.textContent = `${counted([...box.value].length, "character")} make ${counted(tokens.length, "token")}.`;
    },
    { again: true },
  );

  async function typedTerms(server) {
    const opening = (await server.tokenise("")).length; // some models start every text with a token of their own
    const word = async ({ value }) => (value.trim() ? (await server.tokenise(` ${value.trim()}`)).slice(opening) : []);
    const [a, b, c] = await Promise.all([form.a, form.b, form.c].map(word));
    return [[...a, ...c], b];
  }

  box.oninput = () => split();
  form.onsubmit = () => showNearest(typedTerms);
  view.forEachModel(() => {
    out.near.replaceChildren();
    split();
  });
}
