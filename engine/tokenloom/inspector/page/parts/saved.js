// Keeps what was typed and chosen across a reload. A tab has its own texts, and all tabs share the settings.

const PREFIX = "tokenloom-1 "; // the number is the version of what is stored

/** A browser may refuse to store anything, or be full. The page then works on, and only forgets. */
function storeIn(name) {
  return {
    get(key) {
      try {
        return JSON.parse(window[name].getItem(PREFIX + key));
      } catch {
        return null;
      }
    },
    set(key, value) {
      try {
        window[name].setItem(PREFIX + key, JSON.stringify(value));
        return true;
      } catch {
        return false;
      }
    },
  };
}

export const [tabStore, browserStore] = ["sessionStorage", "localStorage"].map(storeIn);

export function keepFields(area, store, name) {
  for (const field of area.querySelectorAll("input[name], textarea[name]")) {
    const [key, property] = [`${name}.${field.name}`, field.type === "checkbox" ? "checked" : "value"];
    field[property] = store.get(key) ?? field[property];
    for (const event of ["input", "filled"]) field.addEventListener(event, () => store.set(key, field[property]));
  }
}

/** For text that the page itself puts in a field. */
export function fill(field, text) {
  field.value = text;
  field.dispatchEvent(new Event("filled"));
}
