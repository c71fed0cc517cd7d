// The page's one tool. It runs in the browser.

const number = { type: "integer", minimum: -999999, maximum: 999999 };
const parameters = { type: "object", properties: { a: number, b: number }, required: ["a", "b"] };

export const TOOLS = [{ type: "function", function: { name: "add", description: "Adds two numbers.", parameters } }];

export function runTool(call) {
  const { a, b } = JSON.parse(call.function.arguments);
  return { role: "tool", tool_call_id: call.id, content: `${a} + ${b} = ${a + b}` };
}
