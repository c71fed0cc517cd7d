"""A small Hugging Face Hub on loopback, with one repository."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPO = "owner/model"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.awake.wait()
        path = self.path.split("?")[0]
        if status := hub.refusal(path):
            self.reply(status)
        elif hub.outage:
            self.reply(hub.outage)
        elif path.lower() == f"/api/models/{REPO}":
            siblings = [{"rfilename": file} for file in hub.files]
            self.reply(200, json.dumps({"id": REPO, "sha": hub.commit, "siblings": siblings}).encode())
        elif not path.startswith(f"/{REPO}/resolve/"):
            self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        elif hub.gated:
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            file = path.split("/", 5)[5]
            if hub.serves_ranges and "Range" in self.headers:
                self.reply_with_range(hub.files[file])
                return
            if self.command == "GET":
                hub.downloads.append(file)
            etag = hashlib.sha256(hub.files[file]).hexdigest()
            self.reply(200, hub.files[file], {"X-Repo-Commit": hub.commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def reply_with_range(self, content):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = content[first : last + 1]
        self.reply(206, body, {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(content)}"})

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wanted only a header hangs up
                self.wfile.write(body)

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.commit, self.gated, self.outage, self.downloads = "a" * 40, False, None, []
        self.serves_ranges, self.waits = True, []
        self.refusal = lambda path: None  # may give a status to answer with
        self.awake = threading.Event()
        self.awake.set()

    def stop(self):
        self.awake.set()
        self.shutdown()
        self.server_close()
