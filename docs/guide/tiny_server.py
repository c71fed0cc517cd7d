"""Chapter 6. All of it behind OpenAI's completions route, with a client that calls it twice."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
from gpt2 import TOKENIZER, show
from prefix_hashing import generate_reusing
from speculation import generate_guessing


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        reply = generate_reusing(body["prompt"], body["max_tokens"], generate_guessing)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(
            json.dumps({"choices": [{"text": TOKENIZER.decode(reply), "token_ids": reply}]}).encode()
        )


def generate_remotely(prompt, count):
    url, body = (
        f"http://127.0.0.1:{server.server_port}/v1/completions",
        {"prompt": prompt, "max_tokens": count},
    )
    return httpx.post(url, json=body, timeout=300, trust_env=False).json()["choices"][0]["token_ids"]


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Completions)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    show(generate_remotely)
    show(generate_remotely)
