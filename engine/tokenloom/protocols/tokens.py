"""Routes that count and convert tokens, for evaluation tools and for clients that watch their context."""

from fastapi import APIRouter, Response
from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.limits import PROMPT_CHARACTERS
from tokenloom.protocols.anthropic import MessagesPrompt
from tokenloom.protocols.chat import ChatPrompt
from tokenloom.protocols.lane import OffLoop
from tokenloom.protocols.served import Prompts
from tokenloom.protocols.wire import Body, Json, Many, json_response
from tokenloom.text.prompt.builder import PromptBuilder


class TokenizeRequest(ChatPrompt):
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: Many[int] = Field(max_length=PROMPT_CHARACTERS)


def tokenized(body: TokenizeRequest, prompts: PromptBuilder) -> Response:
    if body.prompt is not None:
        tokens = prompts.encode(body.prompt, "prompt", bare=not body.add_special_tokens)
    elif body.messages:
        tokens = prompts.build(body.conversation()).tokens
    else:
        raise RequestError("Send a prompt or messages to tokenise.", "prompt")
    return json_response({"count": len(tokens), "max_model_len": prompts.context, "tokens": tokens})


def token_routes() -> APIRouter:
    router = APIRouter()

    @router.post("/tokenize")
    async def tokenize(body: TokenizeRequest, prompts: Prompts, run: OffLoop) -> Response:
        return await run(tokenized, body, prompts)

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeRequest, prompts: Prompts, run: OffLoop) -> Json:
        await run(prompts.check_ids, body.tokens, "tokens")
        return {"prompt": await run(prompts.tokenizer.decode, body.tokens)}

    @router.get("/tokenizer_info")
    async def tokenizer_info(prompts: Prompts) -> Json:
        return {
            **prompts.renderer.special_tokens,
            "chat_template": prompts.renderer.source,
            "model_max_length": prompts.context,
        }

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesPrompt, prompts: Prompts, run: OffLoop) -> Json:
        prompt = await run(lambda: prompts.build(body.conversation()))
        return {"input_tokens": len(prompt.tokens)}

    return router
