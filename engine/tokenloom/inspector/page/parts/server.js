// The one way to ask the server for something. If it wants a key, the browser asked for one with the page, and
// sends it along. The page's own query goes along too, since ?model=NAME chooses among several models.

/** No answer came, as opposed to an answer that refuses. */
export class Unreachable extends Error {}

const withSwitch = (body) => ({ speculate: document.getElementById("speculate").checked, ...body });

/** Once its signal is aborted, every call throws. So work that was cancelled never goes on to show its answer. */
export class Server {
  constructor(signal) {
    this.signal = signal;
  }

  async get(path, query) {
    return this.#arrival((await this.#send(path, {}, query)).json());
  }

  async post(path, body, method = "POST") {
    return this.#arrival((await this.#send(path, { method, body: JSON.stringify(body) })).json());
  }

  async tokenise(text) {
    return (await this.post("inspect/tokens", { text })).tokens;
  }

  /** A reply with all of its steps. A model that reasons is told not to, since these replies are short. */
  trace(body) {
    return this.post("inspect/trace", withSwitch({ temperature: 0, enable_thinking: false, ...body }));
  }

  async *chat(body) {
    const request = { method: "POST", body: JSON.stringify(withSwitch({ ...body, stream: true })) };
    const reader = (await this.#send("v1/chat/completions", request)).body
      .pipeThrough(new TextDecoderStream())
      .getReader();
    for (let part, rest = ""; !(part = await this.#arrival(reader.read())).done;) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new Error(chunk.error.message);
        yield chunk;
      }
    }
    throw new Unreachable();
  }

  async #send(path, request, query = {}) {
    // An address that was opened with a password in it can't be fetched from, so the URL starts at the origin.
    const url = new URL(path, location.origin + location.pathname);
    url.search = new URLSearchParams([...new URLSearchParams(location.search), ...Object.entries(query)]);
    const response = await this.#arrival(fetch(url, { ...request, signal: this.signal }));
    if (response.ok) return response;
    const refusal = await this.#arrival(response.json()); // a proxy whose server is down sends no JSON
    if (!refusal.error?.message) throw new Unreachable();
    throw Object.assign(new Error(refusal.error.message), { code: refusal.error.code });
  }

  async #arrival(promise) {
    try {
      return await promise;
    } catch {
      throw new Unreachable();
    } finally {
      this.signal?.throwIfAborted();
    }
  }
}
