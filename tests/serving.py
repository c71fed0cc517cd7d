"""Runs the real command line, and talks to a server that it started."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TOKENLOOM = (sys.executable, "-m", "tokenloom")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def tokenloom(*arguments, **options):
    return subprocess.run(
        [*TOKENLOOM, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def user(content):
    return [{"role": "user", "content": content}]


def function(name, properties, **more):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Use {name}.", "parameters": schema, **more},
    }


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, url, process=None, log_file=None):
        self.url, self.process, self.log_file = url, process, log_file
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self.log_file.read_text()

    def metric(self, name, **labels):
        """Summed over the samples that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            each for family in families for each in family.samples if each.name in (name, f"tokenloom_{name}")
        ]
        assert samples, name
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 400, response.text
        return response.json()["error"]

    def chunks(self, path, **body):
        response = self.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


class Loaded:
    """A model for a shelf, whose service the test has made already."""

    def __init__(self, service):
        self.name, self.given, self.defaults, self.load = service.name, "", {}, lambda: service


@contextmanager
def serve_here(service, **options):
    """In this process, so that a test can see and steer the engine."""
    import uvicorn

    from tokenloom.server.app import create_app
    from tokenloom.server.guard import Access, guard
    from tokenloom.service.shelf import Shelf

    shelf = service if isinstance(service, Shelf) else Shelf([Loaded(service)]).load_first()
    listener = socket.create_server(("127.0.0.1", 0))
    running = uvicorn.Server(
        uvicorn.Config(guard(create_app(shelf), Access(**options)), log_level="critical")
    )
    thread = threading.Thread(target=running.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        yield Server(f"http://127.0.0.1:{listener.getsockname()[1]}")
    finally:
        running.should_exit = running.force_exit = True
        thread.join()


@contextmanager
def serve(*arguments, command=TOKENLOOM, port=0, **options):
    with tempfile.NamedTemporaryFile() as log:
        line = [*command, "serve", *map(str, arguments), "--port", str(port)]
        process = subprocess.Popen(line, stdout=log, stderr=subprocess.STDOUT, **options)
        file = Path(log.name)

        def address():
            assert process.poll() is None, file.read_text()
            return re.search(r"URL +(http://\S+)/v1", file.read_text())

        try:
            server = Server(eventually(address, 600)[1], process, file)
            with server.http:
                yield server
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for member in (process, *family):
                with suppress(psutil.Error):
                    member.kill()
            process.wait()
