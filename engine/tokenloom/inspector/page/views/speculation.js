import { model } from "../parts/connection.js";
import { bar, h, legend, note } from "../parts/elements.js";
import { aside, counted, ending, speller } from "../parts/text.js";

const LONGEST_REPLY = 96;
const DRAFTERS = { lookup: "looking back in the text", model: "the draft model", grammar: "what the grammar forces" };

/**
 * Gives a function that is to be called on each piece of the reply in turn, and gives that piece's text. What the server
 * leaves out of a reply is left out here too: special tokens, a space at the start, and a string that ends it.
 */
function readerOf(steps, reply) {
  const plain = (tokens) => tokens?.filter((token) => !token.special);
  const start = speller()(plain(steps.flatMap((step) => step.tokens))).indexOf(reply);
  const [from, to, spell] = start < 0 ? [0, Infinity, speller()] : [start, start + reply.length, speller()];
  let read = 0;
  return (tokens) => {
    const [text, at] = [spell(plain(tokens)), read];
    read += text.length;
    return text.slice(Math.max(from - at, 0), Math.max(to - at, 0));
  };
}

function run({ tokens, guesses, accepted }, read) {
  const wrong = tokens.length > accepted ? guesses.slice(accepted) : [];
  const [right, own] = [read(tokens.slice(0, accepted)), read(tokens.slice(accepted))];
  return h(
    "span",
    "run",
    right && h("span", "accepted", right),
    wrong.length > 0 && h("del", "rejected", aside(wrong)),
    own,
  );
}

function byPosition(drafter, steps) {
  const bars = Array.from({ length: Math.max(...steps.map((step) => step.guesses.length)) }, (_, at) => {
    const [tried, right] = [
      steps.filter((step) => step.guesses.length > at),
      steps.filter((step) => step.accepted > at),
    ];
    return bar(`guess ${at + 1}`, right.length / tried.length, `${right.length} of ${tried.length}`);
  });
  return h("div", "", h("h3", "", `Accepted, by position: ${DRAFTERS[drafter]}`), ...bars);
}

function whyNoGuesses(speculate) {
  if (!model.guesses) return "Nothing was guessed, since the server was started with speculation off.";
  if (!speculate) return "Nothing was guessed, since the switch at the top is off.";
  return "Nothing was guessed: the engine found no guess likely enough to pay for its row. Ask it to repeat a text.";
}

export default function (view) {
  const { form, out } = view;
  const start = view.task(async (server) => {
    out.result.replaceChildren();
    const speculate = document.getElementById("speculate").checked;
    const traced = await server.trace({
      messages: [{ role: "user", content: form.text.value }],
      max_tokens: LONGEST_REPLY,
    });
    const steps = traced.steps.filter((step) => step.tokens.length);
    const read = readerOf(steps, traced.choices[0].message.content);
    const drafters = Map.groupBy(
      steps.filter((step) => step.guesses.length),
      (step) => step.drafter,
    );
    const cutOff = ending(
      traced.choices[0].finish_reason,
      traced.usage,
      model.context,
      "Ask for a shorter one to see it end.",
    );
    out.result.replaceChildren(
      h("h3", "", `${counted(traced.usage.completion_tokens, "token")} in ${counted(steps.length, "model run")}`),
      legend({
        accepted: "accepted guess",
        rejected: "rejected guess",
        own: "the model's own token",
        run: "end of a run",
      }),
      h("div", "text", ...steps.map((step) => run(step, read)), read()),
      cutOff ? h("p", "caution", cutOff) : note("The model ended the reply itself."),
      drafters.size
        ? h("div", "columns", ...[...drafters].map((entry) => byPosition(...entry)))
        : note(whyNoGuesses(speculate)),
    );
  });
  form.onsubmit = () => start();
  view.forEachModel(() => out.result.replaceChildren());
}
