"""Routes that count and convert tokens, for evaluation tools and for clients that watch their context."""

from fastapi import APIRouter, Response
from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.limits import PROMPT_CHARACTERS
from tokenloom.protocols.anthropic import MessagesPrompt
from tokenloom.protocols.chat import ChatPrompt
from tokenloom.protocols.served import Prompts
from tokenloom.protocols.wire import Body, Json, Many, json_response


class TokenizeRequest(ChatPrompt):
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: Many[int] = Field(max_length=PROMPT_CHARACTERS)


def token_routes() -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    def tokenize(body: TokenizeRequest, prompts: Prompts) -> Response:
        if body.prompt is not None:
            tokens = prompts.encode(body.prompt, "prompt", bare=not body.add_special_tokens)
        elif body.messages:
            tokens = prompts.build(body.conversation()).tokens
        else:
            raise RequestError("Send a prompt or messages to tokenise.", "prompt")
        return json_response({"count": len(tokens), "max_model_len": prompts.context, "tokens": tokens})

    @router.post("/detokenize")
    def detokenize(body: DetokenizeRequest, prompts: Prompts) -> Json:
        prompts.check_ids(body.tokens, "tokens")
        return {"prompt": prompts.tokenizer.decode(body.tokens)}

    @router.get("/tokenizer_info")
    async def tokenizer_info(prompts: Prompts) -> Json:
        return {
            **prompts.renderer.special_tokens,
            "chat_template": prompts.renderer.source,
            "model_max_length": prompts.context,
        }

    @router.post("/v1/messages/count_tokens")
    def count_tokens(body: MessagesPrompt, prompts: Prompts) -> Json:
        return {"input_tokens": len(prompts.build(body.conversation()).tokens)}

    return router
