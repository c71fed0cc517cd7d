"""Routes that count and convert tokens, for evaluation tools and for clients that watch their context."""

from fastapi import APIRouter, Response
from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.limits import PROMPT_CHARACTERS, require_short
from tokenloom.server.anthropic import MessagesPrompt
from tokenloom.server.chat import ChatPrompt
from tokenloom.server.wire import Body, Json, Many, json_response
from tokenloom.service import Service


class TokenizeRequest(ChatPrompt):
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: Many[int] = Field(max_length=PROMPT_CHARACTERS)


def token_routes(service: Service) -> APIRouter:
    router, tokenizer = APIRouter(), service.tokenizer

    @router.post("/tokenize")
    def tokenize(body: TokenizeRequest) -> Response:
        if body.prompt is not None:
            require_short(len(body.prompt), service.context, "prompt")
            tokens = (tokenizer.encode_prompt if body.add_special_tokens else tokenizer.encode)(body.prompt)
        elif body.messages:
            tokens = service.chat_prompt(body.conversation()).tokens
        else:
            raise RequestError("Send a prompt or messages to tokenise.", "prompt")
        return json_response({"count": len(tokens), "max_model_len": service.context, "tokens": tokens})

    @router.post("/detokenize")
    def detokenize(body: DetokenizeRequest) -> Json:
        service.check_ids(body.tokens, "tokens")
        return {"prompt": tokenizer.decode(body.tokens)}

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return {
            **service.special_tokens,
            "chat_template": service.chat.source,
            "model_max_length": service.context,
        }

    @router.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesPrompt) -> Json:
        return {"input_tokens": len(service.chat_prompt(body.conversation()).tokens)}

    return router
