"""/v1/embeddings."""

import base64
from typing import Any, Literal

from fastapi import APIRouter, Response

from tokenloom.errors import RequestError
from tokenloom.protocols.wire import Body, Texts, json_response
from tokenloom.service.service import Service

MOST_INPUTS = 2048


class EmbeddingsRequest(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def embedding_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/embeddings")
    def embed(body: EmbeddingsRequest) -> Response:
        return embeddings(service, body)

    return router


def embeddings(service: Service, body: EmbeddingsRequest) -> Response:
    if not (embedder := service.embedder):
        raise RequestError("This server has no embedding model. Start it with --embedding-model.", "model")
    if body.dimensions not in (None, width := embedder.spec.hidden_size):
        raise RequestError(
            f"This model's vectors have {width} dimensions. Leave dimensions out.", "dimensions"
        )
    if body.input == []:
        raise RequestError("input is an empty list. Give a text to embed.", "input")
    several = isinstance(body.input, list) and not isinstance(body.input[0], int)
    given: Any = body.input if several else [body.input]
    if len(given) > MOST_INPUTS:
        raise RequestError(f"input has over {MOST_INPUTS} items. Send them in several requests.", "input")
    texts = [embedder.tokens(each, f"input[{at}]" if several else "input") for at, each in enumerate(given)]
    vectors = service.embed(texts)
    packed = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": at,
            "embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if packed
            else vector.tolist(),
        }
        for at, vector in enumerate(vectors)
    ]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, texts)))
    return json_response({"object": "list", "data": data, "model": embedder.name, "usage": usage})
