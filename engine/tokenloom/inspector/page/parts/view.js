// A view is one section of the page. This is the one way in which a view is shown, does work, and fails.

import { announce, model, serverLost, whenModelChanges } from "./connection.js";
import { button, h } from "./elements.js";
import { Server, Unreachable } from "./server.js";
import { counted } from "./text.js";

const tooSmall = () =>
  `This view's prompt doesn't fit the server's context of ${counted(model.context, "token")}. Raise --max-context or --kv-cache-tokens.`;

export class View {
  #running = new Set(); // of AbortControllers
  #problems = new Map(); // by task
  #whyNot = () => "";
  #prepare = () => {};
  #preparedFor;

  constructor(name) {
    this.section = document.querySelector(`[data-view=${name}]`);
    this.link = document.querySelector(`nav [href="#${name}"]`);
    this.form = this.section.querySelector("form");
    this.out = Object.fromEntries(
      [...this.section.querySelectorAll("[data-out]")].map((each) => [each.dataset.out, each]),
    );
    this.stopButton = this.form?.stop ?? this.form.appendChild(button("Stop"));
    this.stopButton.onclick = () => this.#running.forEach((controller) => controller.abort());
    this.section.querySelector("h2").after((this.excuse = h("p", "excuse")));
    this.#showWork();
    whenModelChanges(() => this.show(this.shown));
  }

  get shown() {
    return !this.section.hidden;
  }

  get problems() {
    return [...this.#problems.values()];
  }

  /** For a view that only some models have. The function gives the reason for a model that doesn't. */
  onlyIf(whyNot) {
    this.#whyNot = whyNot;
  }

  /** The function runs when the view is first opened, and again for each new model. */
  forEachModel(prepare) {
    this.#prepare = prepare;
  }

  show(shown) {
    const excuse = (model && this.#whyNot(model)) || "";
    this.section.hidden = !shown;
    this.section.classList.toggle("excused", Boolean(excuse));
    this.excuse.textContent = excuse;
    this.link.ariaCurrent = shown ? "page" : null;
    if (model) this.link.hidden = Boolean(excuse) && !shown;
    if (shown && !excuse && model !== this.#preparedFor) {
      this.#preparedFor = model;
      this.#problems.clear();
      this.#prepare(model);
    }
  }

  /**
   * Gives a function that starts `work(server, ...)`, and cancels the run before if that is still going. So a slow
   * answer never overwrites a newer one. With `again`, work that found the server down is run once more when it is back.
   * With `ownPrompt`, the prompt is mostly the page's, so its user isn't told to shorten it.
   */
  task(work, { again = false, ownPrompt = false } = {}) {
    let latest;
    const run = async (given, mayRepeat) => {
      latest?.abort();
      const own = (latest = new AbortController());
      this.#running.add(own);
      this.#problems.delete(work);
      this.#showWork();
      try {
        await work(new Server(own.signal), ...given);
      } catch (error) {
        if (own.signal.aborted) return;
        if (error instanceof Unreachable)
          serverLost().then(() => mayRepeat && !own.signal.aborted && run(given, false));
        else
          this.#problems.set(work, ownPrompt && error.code === "context_length_exceeded" ? tooSmall() : error.message);
      } finally {
        this.#running.delete(own);
        this.#showWork();
      }
    };
    return Object.assign((...given) => run(given, again), { cancel: () => latest?.abort() });
  }

  #showWork() {
    this.section.ariaBusy = String(this.#running.size > 0);
    this.stopButton.disabled = !this.#running.size;
    if (this.shown) announce(this.problems);
  }
}

// No form is ever sent anywhere: each view's own handler does its work.
addEventListener("submit", (event) => event.preventDefault());
