// The one way to make text of tokens, and words of numbers.

// Controls, odd spaces, joiners and the like: all that would leave a label blank.
const INVISIBLE = /[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/gu;
const SIGNS = { " ": "·", "\n": "↵", "\t": "→" };

export const ids = (tokens) => tokens.map((token) => token.id);
const bytesOf = (tokens) =>
  Uint8Array.from(
    tokens.flatMap((token) => token.bytes.match(/\w\w/g) ?? []),
    (hex) => parseInt(hex, 16),
  );

/**
 * A character's bytes may lie in several tokens. So a text that is shown in pieces is read by one speller from start
 * to end, and each character comes with the piece that completes it. Called with no tokens, it ends the text.
 */
export function speller() {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return (tokens) => (tokens ? decoder.decode(bytesOf(tokens), { stream: true }) : decoder.decode());
}

/** The whole characters of these tokens. */
export const spell = (tokens) => speller()(tokens);

function sign(character) {
  const code = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return SIGNS[character] ?? `‹U+${code}›`;
}

/** A token on its own. The server has written any byte that is no whole character as \xNN. */
export const label = (token) => token.text.replace(INVISIBLE, sign).replace(/^\p{M}/u, "◌$&") || `‹id ${token.id}›`;

/** Tokens that stand outside the text, such as rejected guesses. */
export function aside(tokens) {
  try {
    return new TextDecoder("utf-8", { ignoreBOM: true, fatal: true }).decode(bytesOf(tokens)).replaceAll("\n", "↵");
  } catch {
    return tokens
      .map((token) => token.text)
      .join("")
      .replaceAll("\n", "↵");
  }
}

export const whole = (number) => Math.round(number).toLocaleString("en");
export const rough = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const total = (numbers) => numbers.reduce((sum, number) => sum + number, 0);

export function percent(share) {
  if (share > 0 && share < 0.00005) return "<0.01%";
  return `${(100 * share).toFixed(share > 0 && share < 0.01 ? 2 : 1)}%`;
}

/** Why a reply ended, if it wasn't the model that ended it. `cure` is for the page's own limit. */
export function ending(finishReason, usage, context, cure) {
  if (finishReason !== "length") return "";
  if (usage.total_tokens >= context) {
    return `The reply was cut off: it filled the model's context of ${counted(context, "token")}. Shorten or remove a message.`;
  }
  return `The reply was cut off at this view's limit of ${counted(usage.completion_tokens, "token")}. ${cure}`;
}
