import { action, bar, h, joined, percent, visible } from "./parts.js";
import { call, tokenise } from "./server.js";

const total = (values) => values.reduce((sum, value) => sum + value, 0);

/** The engine's own rule, on logits that fall from 0: temperature, then top-k, then top-p. */
function reshape(logits, temperature, topK, topP) {
  if (!temperature) return [1];
  const weights = logits.slice(0, topK || undefined).map((logit) => Math.exp(logit / temperature));
  const enough = topP < 1 ? topP * total(weights) : Infinity;
  let [kept, sum] = [0, 0];
  while (kept < weights.length && sum < enough) sum += weights[kept++];
  return weights.slice(0, kept).map((weight) => weight / sum);
}

export default function (section, out) {
  const form = section.querySelector("form");
  let tokens, found;

  function showCandidates() {
    const settings = ["temperature", "topK", "topP"].map((name) => {
      form[`${name}Shown`].value = name === "topK" && form.topK.value === "0" ? "off" : form[name].value;
      return form[name].valueAsNumber;
    });
    if (!found) return;
    const chances = reshape(found.logits, ...settings);
    const bars = found.candidates.map((token, index) => {
      const chance = chances[index];
      const button = bar(visible(token), chance ?? 0, chance === undefined ? "cut" : percent(chance), "button");
      button.dataset.chance = chance ?? 0;
      button.onclick = () => take(token, true);
      return button;
    });
    const rest = chances.slice(bars.length);
    out.candidates.replaceChildren(h("h3", "", "Candidates"), ...bars, bar(`${rest.length} others`, total(rest), percent(total(rest))));
  }

  async function predict(given) {
    found = await call("inspect/next", { tokens: given.map((token) => token.id) });
    tokens = given;
    out.text.hidden = form.take.disabled = false;
    out.text.textContent = joined(tokens);
    showCandidates();
    const guesses = found.layer_guesses.map((token, layer) => {
      const chance = found.layer_chances[layer];
      return bar(`${String(layer).padStart(2)} ${visible(token)}`, chance, percent(chance));
    });
    out.layers.replaceChildren(h("h3", "", "The best guess after each layer"), ...guesses);
  }

  const take = action(section, async (token, fromBar) => {
    await predict([...tokens, token ?? found.candidates[0]]);
    if (fromBar) out.candidates.querySelector("button").focus({ preventScroll: true });
  });
  form.onsubmit = action(section, async () => predict(await tokenise(form.text.value)));
  form.take.onclick = () => take();
  form.oninput = showCandidates;
  showCandidates();
}
