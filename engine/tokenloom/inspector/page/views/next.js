import { bar, h, note, once, sendOnEnter } from "../parts/elements.js";
import { fill } from "../parts/saved.js";
import { ids, label, percent, speller, total, whole } from "../parts/text.js";

/** The engine's own rule, on logits that fall from 0: temperature, then top-k, then top-p. */
function reshape(logits, temperature, topK, topP) {
  if (!temperature) return [1];
  const weights = logits.slice(0, topK || undefined).map((logit) => Math.exp(logit / temperature));
  const enough = topP < 1 ? topP * total(weights) : Infinity;
  let [kept, sum] = [0, 0];
  while (kept < weights.length && sum < enough) sum += weights[kept++];
  return weights.slice(0, kept).map((weight) => weight / sum);
}

export default function (view) {
  const { form, out } = view;
  // The box's tokens are remembered until it is edited. Its text alone won't do, since a token may be half a character.
  let tokens, found;

  function forget() {
    found = undefined;
    out.results.inert = true;
  }

  function showCandidates() {
    const settings = ["temperature", "topK", "topP"].map((name) => {
      out[name].textContent = name === "topK" && form.topK.value === "0" ? "off" : form[name].value;
      return form[name].valueAsNumber;
    });
    if (!found) return;
    const chances = reshape(found.logits, ...settings);
    const bars = found.candidates.map((token, index) => {
      const chance = chances[index];
      const button = bar(label(token), chance ?? 0, chance === undefined ? "cut" : percent(chance), "button");
      button.dataset.chance = chance ?? 0;
      button.disabled = chance === undefined;
      button.onclick = once(() => takeFromBar(token));
      return button;
    });
    const rest = chances.slice(bars.length);
    out.candidates.replaceChildren(
      h("h3", "", "Candidates"),
      ...bars,
      bar(`${whole(rest.length)} others`, total(rest), percent(total(rest))),
    );
  }

  async function predict(server) {
    forget();
    tokens ??= await server.tokenise(form.text.value);
    found = await server.post("inspect/next", { tokens: ids(tokens) });
    const guesses = found.layer_guesses.map((token, layer) => {
      const chance = found.layer_chances[layer];
      return bar(`${String(layer).padStart(2)} ${label(token)}`, chance, percent(chance));
    });
    out.tokens.replaceChildren(...tokens.map((token) => h("bdi", "piece", label(token))));
    const spell = speller();
    spell(tokens);
    out.unfinished.hidden = !spell();
    out.layers.replaceChildren(
      h("h3", "", "The best guess after each layer"),
      note("Layer, token and its chance"),
      ...guesses,
    );
    out.results.inert = out.results.hidden = false;
    showCandidates();
  }

  function append(token) {
    const spell = speller();
    spell(tokens);
    fill(form.text, form.text.value + spell([token]));
    tokens = [...tokens, token];
  }

  const run = view.task(async (server, takeLikeliest) => {
    if (takeLikeliest) {
      if (!found) await predict(server);
      append(found.candidates[0]);
    }
    await predict(server);
  });

  async function takeFromBar(token) {
    append(token);
    await run(false);
    if (document.activeElement === document.body) out.candidates.querySelector("button").focus({ preventScroll: true });
  }

  function startAfresh() {
    run.cancel();
    forget();
    tokens = undefined;
  }

  form.onsubmit = () => run(false);
  form.take.onclick = once(() => run(true));
  form.text.oninput = startAfresh;
  form.oninput = showCandidates;
  sendOnEnter(form.text, form.predict);
  view.forEachModel(() => {
    if (tokens) startAfresh();
    out.results.hidden = true;
  });
  showCandidates();
}
