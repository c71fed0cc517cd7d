"""The routes that make no response: they count a prompt, or read or delete what is kept."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from tokenloom.cache.prefix import scope_of
from tokenloom.errors import RequestError
from tokenloom.protocols.fields import NO_SUMMARIES
from tokenloom.protocols.lane import OffLoop
from tokenloom.protocols.responses.request import ResponsesRequest, read_turn
from tokenloom.protocols.responses.store import ResponseStore
from tokenloom.protocols.served import Prompts
from tokenloom.protocols.wire import Json, Key, error_body, json_response


def not_found(response_id: str) -> Response:
    message = (
        f"The response {response_id[:100]!r} was not found. It wasn't stored, or it has been dropped. "
        "If it was made with a cache_salt, add that to the query."
    )
    return json_response(error_body(404, message), 404)


def listed(item: Json) -> Json:
    """A message may be sent in short, but is listed in full."""
    if item.get("type") not in (None, "message"):
        return {"status": "completed"} | item
    content = item.get("content") or []
    if isinstance(content, str):
        said = {"type": "output_text", "annotations": []}
        content = [(said if item["role"] == "assistant" else {"type": "input_text"}) | {"text": content}]
    return {"status": "completed"} | item | {"type": "message", "content": content}


def response_routes(store: ResponseStore) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    @router.post("/input_tokens")
    async def input_tokens(body: ResponsesRequest, key: Key, prompts: Prompts, run: OffLoop) -> Json:
        prompt = await run(lambda: prompts.build(read_turn(body, key, store, prompts).prompt))
        return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}

    @router.post("/compact")
    def compact() -> None:
        raise RequestError(f"/v1/responses/compact {NO_SUMMARIES}")

    @router.get("/{response_id}")
    def retrieve(response_id: str, key: Key, cache_salt: str = "", stream: bool = False) -> Response:
        if stream:
            raise RequestError("stream is not supported for a kept response. Leave it out.", "stream")
        kept = store.get(scope_of(key, cache_salt), response_id)
        return Response(kept.response_json, media_type="application/json") if kept else not_found(response_id)

    @router.delete("/{response_id}")
    def delete(response_id: str, key: Key, cache_salt: str = "") -> Response:
        if not store.get(scope := scope_of(key, cache_salt), response_id):
            return not_found(response_id)
        store.delete(scope, response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    @router.get("/{response_id}/input_items")
    def input_items(
        response_id: str,
        key: Key,
        cache_salt: str = "",
        after: str = "",
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        if not (kept := store.get(scope_of(key, cache_salt), response_id)):
            return not_found(response_id)
        items = kept.input if order == "asc" else kept.input[::-1]
        # Where a client has used an id twice, the last wins, so that paging always comes to an end.
        starts = {"": 0} | {item["id"]: at + 1 for at, item in enumerate(items)}
        if after not in starts:
            raise RequestError("after is not the id of an input item. Use a page's last_id.", "after")
        page = list(map(listed, items[starts[after] :][:limit]))
        ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
        more = starts[after] + limit < len(items)
        return json_response({"object": "list", "data": page, "has_more": more, **ends})

    return router
