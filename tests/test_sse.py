"""Both of the project's stream readers take events however a server spells and cuts them."""

import httpx
import pytest

from tokenloom.sse import read_chunks
from tokenloom_bench.remote import remote_target

STREAM = (
    ': keep-alive\n\nid: 1\ndata: {"text": "a\u2028b"}\n\nretry: 5\n\n'
    'event: message\r\ndata:{"text":\r\ndata: "é"}\r\n\r\ndata: [DONE]\n\n'
).encode()


def answer(request):
    if request.method == "GET":
        return httpx.Response(200, json={"data": [{"id": "any"}]})
    return httpx.Response(200, content=(STREAM[at : at + 1] for at in range(len(STREAM))))


def as_a_command(client):
    with client.stream("POST", "/completions") as response:
        return list(read_chunks(response))


def as_the_benchmark(client):
    return list(remote_target(client).stream({"prompt": ""}))


@pytest.mark.parametrize("read", [as_a_command, as_the_benchmark])
def test_comments_split_lines_and_a_line_separator_in_the_text_do_no_harm(read):
    with httpx.Client(base_url="http://localhost/v1", transport=httpx.MockTransport(answer)) as client:
        assert read(client) == [{"text": "a\u2028b"}, {"text": "é"}]
