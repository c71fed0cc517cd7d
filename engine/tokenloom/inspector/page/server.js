// Calls to the server. If it wants a key, the browser asked for one with the page, and sends it with these.
// The page's own query goes with each too, since ?model=NAME chooses among several models.

async function send(path, body, more) {
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path + location.search, { ...request, ...more });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

const withSwitch = (body) => ({ speculate: document.getElementById("speculate").checked, ...body });

export const call = async (path, body, more) => (await send(path, body, more)).json();
export const tokenise = async (text) => (await call("inspect/tokens", { text })).tokens;
export const trace = (body) => call("inspect/trace", withSwitch({ temperature: 0, ...body }));

export async function* chatChunks(body, signal) {
  const response = await send("v1/chat/completions", withSwitch({ ...body, stream: true }), { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part, rest = ""; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
