import { action, bar, h, joined, legend } from "./parts.js";
import { trace } from "./server.js";

function run({ tokens, guesses, accepted }) {
  const wrong = tokens.length > accepted ? guesses.slice(accepted) : [];
  const parts = [h("span", "accepted", joined(tokens.slice(0, accepted))), h("del", "rejected", joined(wrong).replaceAll("\n", "↵"))];
  return h("span", "run", ...parts, joined(tokens.slice(accepted)));
}

function byPosition(drafter, steps) {
  const bars = Array.from({ length: Math.max(...steps.map((step) => step.guesses.length)) }, (_, at) => {
    const [tried, right] = [steps.filter((step) => step.guesses.length > at), steps.filter((step) => step.accepted > at)];
    return bar(`guess ${at + 1}`, right.length / tried.length, `${right.length} of ${tried.length}`);
  });
  return h("div", "", h("h3", "", `Accepted, by position: ${drafter}`), ...bars);
}

export default function (section, out) {
  const form = section.querySelector("form");
  form.onsubmit = action(section, async () => {
    const traced = await trace({ messages: [{ role: "user", content: form.text.value }], max_tokens: 96 });
    const steps = traced.steps.filter((step) => step.tokens.length);
    const drafters = Map.groupBy(steps.filter((step) => step.guesses.length), (step) => step.drafter);
    out.result.replaceChildren(
      h("h3", "", `${traced.usage.completion_tokens} tokens in ${steps.length} model runs`),
      legend({ accepted: "accepted guess", rejected: "rejected guess", own: "the model's own token", run: "end of a run" }),
      h("div", "text", ...steps.map(run)),
      h("div", "columns", ...[...drafters].map((entry) => byPosition(...entry))),
    );
  });
}
