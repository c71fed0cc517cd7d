// What the views are built from. Text only ever becomes a text node, so it is never read as HTML.

export function h(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const visible = (token) => token.text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
export const legend = (labels) => h("p", "legend", ...Object.entries(labels).map(([name, text]) => h("span", name, text)));

export function joined(tokens) {
  const bytes = tokens.flatMap((token) => token.bytes.match(/\w\w/g) ?? []).map((hex) => parseInt(hex, 16));
  return new TextDecoder().decode(new Uint8Array(bytes));
}

export function sized(className, share) {
  const element = h("div", className);
  element.style.width = percent(Math.max(share, 0));
  return element;
}

export function bar(label, share, figure, tag = "div") {
  return h(tag, "bar", h("span", "", label), h("span", "", sized("fill", share)), h("span", "", figure));
}

/** Buttons of which one at a time is pressed. */
export function choices(items, content, onChoose) {
  const buttons = items.map((item) => h("button", "", ...content(item)));
  buttons.forEach((button, index) => {
    button.ariaPressed = "false";
    button.onclick = () => {
      for (const other of buttons) other.ariaPressed = String(other === button);
      onChoose(items[index], index);
    };
  });
  return buttons;
}

export function cachedPrompt(tokens, cache) {
  const cut = cache.cached_tokens;
  const text = h("div", "text", h("span", "cached", joined(tokens.slice(0, cut))), h("span", "computed", joined(tokens.slice(cut))));
  text.tabIndex = 0;
  return [legend({ cached: `${cut} cached`, computed: `${cache.computed_tokens} computed` }), text];
}

export function report(error) {
  const problem = document.getElementById("problem");
  problem.hidden = !error;
  problem.textContent = error?.message ?? "";
}

/** A handler that shows its errors. While it runs, only the latest further call is kept, to run after it. */
export function action(section, work) {
  let running = false;
  let next;
  return async (...given) => {
    given[0]?.preventDefault?.();
    next = given;
    if (running) return;
    running = true;
    section.ariaBusy = "true";
    while (next) {
      const taken = next;
      next = undefined;
      report(null);
      await work(...taken).catch(report);
    }
    running = false;
    section.ariaBusy = "false";
  };
}
