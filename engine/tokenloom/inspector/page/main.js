// Shows one view at a time. Each is a module that is handed its section when it is first opened.

import { report } from "./parts.js";
import { call } from "./server.js";

const sections = [...document.querySelectorAll("section")];
const model = call("inspect/model");
const started = new Set();

async function show() {
  const section = sections.find((each) => location.hash === `#${each.dataset.view}`) ?? sections[0];
  const name = section.dataset.view;
  report(null);
  if (!started.has(name)) {
    started.add(name);
    const outputs = [...section.querySelectorAll("[data-out]")].map((element) => [element.dataset.out, element]);
    (await import(`./${name}.js`)).default(section, Object.fromEntries(outputs), await model);
  }
  for (const each of sections) each.hidden = each !== section;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
}

document.getElementById("theme").onclick = () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
};
addEventListener("hashchange", () => show().catch(report));
show().catch(report);

const { name, models } = await model;
const chooser = document.createElement("select");
chooser.ariaLabel = "Model";
chooser.append(...models.map((each) => new Option(each, each, false, each === name)));
chooser.onchange = () => (location.search = new URLSearchParams({ model: chooser.value }));
document.getElementById("model").append(models.length > 1 ? chooser : name);
