// The page's one tool. It runs in the browser, and adds exactly, however many digits the numbers have.

const parameters = {
  type: "object",
  properties: { a: { type: "number" }, b: { type: "number" } },
  required: ["a", "b"],
};
const LARGEST_EXPONENT = 1000;

export const TOOLS = [{ type: "function", function: { name: "add", description: "Adds two numbers.", parameters } }];

/** As a whole number, and the power of ten that multiplies it. */
function parse(text) {
  const [, integer, fraction = "", exponent = 0] = /^(-?\d+)(?:\.(\d+))?(?:e(.+))?$/i.exec(text);
  return { digits: BigInt(integer + fraction), power: Number(exponent) - fraction.length };
}

function add(...texts) {
  const numbers = texts.map(parse);
  if (numbers.some(({ power }) => Math.abs(power) > LARGEST_EXPONENT)) return "too long to write out";
  const decimals = -Math.min(0, ...numbers.map(({ power }) => power));
  const [a, b] = numbers.map(({ digits, power }) => digits * 10n ** BigInt(power + decimals));
  const digits = String(a + b)
    .replace("-", "")
    .padStart(decimals + 1, "0");
  const point = digits.length - decimals;
  return `${a + b < 0 ? "-" : ""}${digits.slice(0, point)}.${digits.slice(point)}`.replace(/\.?0*$/, "");
}

export function runTool(call) {
  // The numbers are put in quotes first, since JSON.parse would round them.
  const { a, b } = JSON.parse(
    call.function.arguments.replace(/"(?:[^"\\]|\\.)*"|(-?\d[\d.e+-]*)/gi, (all, number) =>
      number ? `"${number}"` : all,
    ),
  );
  return { role: "tool", tool_call_id: call.id, content: `${a} + ${b} = ${add(a, b)}` };
}
