"""/v1/embeddings."""

import base64
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray

from tokenloom.errors import RequestError
from tokenloom.protocols.lane import Lane
from tokenloom.protocols.wire import Body, Texts, json_response
from tokenloom.service.embedder import Embedder, passes

MOST_INPUTS = 2048


class EmbeddingsRequest(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def embedding_routes(embedder: Embedder | None) -> APIRouter:
    router, lane = APIRouter(), Lane()

    @router.post("/v1/embeddings")
    async def embed(body: EmbeddingsRequest) -> Response:
        if not embedder:
            raise RequestError(
                "This server has no embedding model. Start it with --embedding-model.", "model"
            )
        texts = await lane.run(read_texts, embedder, body)
        vectors = [vector for batch in passes(texts) for vector in await lane.run(embedder.embed, batch)]
        return await lane.run(answer, embedder.name, body, vectors, sum(map(len, texts)))

    return router


def read_texts(embedder: Embedder, body: EmbeddingsRequest) -> list[list[int]]:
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
    return [embedder.tokens(each, f"input[{at}]" if several else "input") for at, each in enumerate(given)]


def answer(name: str, body: EmbeddingsRequest, vectors: list[NDArray[np.float32]], tokens: int) -> Response:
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
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], tokens)
    return json_response({"object": "list", "data": data, "model": name, "usage": usage})
