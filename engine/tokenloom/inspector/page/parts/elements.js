// What the views are built from. Text only ever becomes a text node, so it is never read as HTML.

export function h(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export const note = (...children) => h("p", "note", ...children);
/** A double click is one choice, though its second half may land on a button that has just taken this one's place. */
export const once = (act) => (event) => event.detail < 2 && act();
export const button = (text, act) => Object.assign(h("button", "", text), { type: "button", onclick: once(act) });
export const legend = (labels) =>
  h("p", "legend", ...Object.entries(labels).map(([name, text]) => h("span", name, text)));

export function sized(className, share) {
  const element = h("div", className);
  element.style.width = `${100 * Math.max(share, 0)}%`;
  return element;
}

export function bar(label, share, figure, tag = "div") {
  return h(tag, "bar", h("bdi", "", label), h("span", "", sized("fill", share)), h("span", "", figure));
}

export function table(heads, rows) {
  const row = (tag, cells) => h("tr", "", ...cells.map((cell) => h(tag, "", cell)));
  const scroller = h("div", "scroller", h("table", "", row("th", heads), ...rows.map((cells) => row("td", cells))));
  scroller.tabIndex = 0;
  return scroller;
}

/** Buttons of which one at a time is pressed. */
export function choices(items, content, onChoose) {
  const buttons = items.map((item, index) => h("button", "", ...content(item, index)));
  buttons.forEach((each, index) => {
    each.ariaPressed = "false";
    each.onclick = () => {
      for (const other of buttons) other.ariaPressed = String(other === each);
      onChoose(items[index], index);
    };
  });
  return buttons;
}

/** Gives a list new options, each a value and its text. It keeps its choice if that is still among them. */
export function offer(select, options, usual) {
  const chosen = options.some(([value]) => String(value) === select.value) ? select.value : usual;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  select.value = chosen;
}

/** In a box of several lines, Enter sends, and Shift with Enter starts a new line. */
export function sendOnEnter(box, send) {
  box.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send.click();
  };
}
