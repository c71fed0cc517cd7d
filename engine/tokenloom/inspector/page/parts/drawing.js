// Pictures in SVG. They are drawn at the width that they get, so their text is as large on a phone as anywhere.

import { h } from "./elements.js";

export function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

export const line = (x1, y1, x2, y2, className) => shape("line", { x1, y1, x2, y2, class: className });
export const words = (x, y, text, anchor = "middle", more = {}) =>
  shape("text", { x, y, "text-anchor": anchor, ...more }, text);

/** The function that takes numbers from `low` to `high` to places from `start` to `end`. */
export const scale = (low, high, start, end) => (number) =>
  start + ((number - low) / (high - low || 1)) * (end - start);

/** `draw` is given the width, and gives the shapes. */
export function picture(description, height, draw) {
  const svg = shape("svg", { width: "100%", height, role: "img", "aria-label": description });
  const frame = h("div", "picture", svg);
  new ResizeObserver(() => frame.clientWidth && svg.replaceChildren(...draw(frame.clientWidth))).observe(frame);
  return frame;
}
