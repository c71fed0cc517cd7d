"""Reaches the server at --url, for the commands that are clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

import httpx

from tokenloom.errors import GenerationError, RequestError

SILENCE_SECONDS = 600


def connect(url: str, api_key: str | None) -> httpx.Client:
    try:
        return httpx.Client(
            base_url=(root := httpx.URL(api_root(url))),
            headers=bearer(api_key),
            timeout=httpx.Timeout(SILENCE_SECONDS, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=root.host not in ("127.0.0.1", "localhost", "::1"),  # a proxy can't reach those
        )
    except httpx.InvalidURL as error:
        raise RequestError(
            f"--url {url!r} is not an address ({error}). Give one like 127.0.0.1:8000."
        ) from error


def bearer(api_key: str | None) -> dict[bytes, bytes]:
    return {b"authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {}


def api_root(url: str) -> str:
    """People give a server's address with or without the scheme and the /v1."""
    url = url.strip().rstrip("/").removesuffix("/v1")
    return f"{url}/v1" if "://" in url else f"http://{url}/v1"


@contextmanager
def answered_by(client: httpx.Client) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise GenerationError(
            f"No answer from {client.base_url} ({error}). Is a server running there?"
        ) from error


def accepted(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        said = response.read().decode(errors="replace")
        raise RequestError(f"The server answered {response.status_code}: {said}")
    return response


def contexts_of(client: httpx.Client) -> dict[str, int]:
    """By name, for the models that make replies."""
    with answered_by(client):
        response = accepted(client.get("/models"))
    try:
        return {each["id"]: each["max_model_len"] for each in response.json()["data"] if "task" not in each}
    except (ValueError, KeyError, TypeError) as error:
        raise RequestError(f"{client.base_url} is not a tokenloom server. Check --url.") from error


def name_on_server(client: httpx.Client, model: str) -> str:
    with answered_by(client):
        return accepted(client.get(f"/models/{quote(model, safe='')}")).json()["id"]
