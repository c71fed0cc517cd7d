"""What the page is told of the model and of the running engine: its shape, its prompts and its pool."""

import time
from dataclasses import replace

from tokenloom.core.view import ScopePicture
from tokenloom.inspector.lens import MOST_TOKENS
from tokenloom.inspector.trace import chunk_json, tokens_json
from tokenloom.inspector.weights import rounded_parts
from tokenloom.protocols.chat import ChatPrompt
from tokenloom.protocols.wire import Json
from tokenloom.service.service import Service
from tokenloom.text.prompt.builder import PromptBuilder
from tokenloom.text.prompt.edges import message_spans
from tokenloom_kernels.operands import BLOCK_SIZE
from tokenloom_weights.spec import LayerSpec

STEPS_SHOWN = 16


def model_json(service: Service) -> Json:
    view, renderer = service.view, service.prompts.renderer
    layers, layout = view.decoder.spec.layers, view.layout
    return {
        "name": service.name,
        "context": service.context,
        "layers": len(layers),
        "most_tokens": min(MOST_TOKENS, service.context),
        "weights": service.description["model"],  # its name, with their formats
        "layer_shapes": list(map(layer_json, layers)),
        "snapshots": "states" if layout.state_pages else "windows" if layout.window_pages else None,
        "rounded": any(rounded_parts(view)),
        "guesses": view.guesses,
        "chats": not renderer.plain,
        "reasons": renderer.format.thought is not None,
    }


def layer_json(layer: LayerSpec) -> Json:
    attention, experts = layer.attention, layer.experts
    return {
        "attention": attention and {"window": attention.window, "sinks": attention.sinks},
        "experts": experts
        and {"count": experts.count, "chosen": experts.chosen, "beside_dense": len(layer.mlp.parts) > 1},
    }


def prompt_json(body: ChatPrompt, prompts: PromptBuilder) -> Json:
    tokenizer = prompts.tokenizer
    conversation = body.conversation()
    whole, bare = prompts.build(conversation), prompts.build(replace(conversation, tools=()))
    system = message_spans(bare, tokenizer)[0].stop if conversation.messages[0].role == "system" else 0
    parts = {
        "system": system,
        "tools": len(whole.tokens) - len(bare.tokens),
        "history": len(bare.tokens) - system,
    }
    return {"tokens": tokens_json(tokenizer, whole.tokens[: prompts.context]), "parts": parts}


def pool_json(picture: ScopePicture) -> Json:
    now = time.monotonic()
    return {
        "blocks": picture.block_states,
        "block_size": BLOCK_SIZE,
        "batches": [
            [chunk_json(note.record) | {"request": note.request_number} for note in step]
            for step in picture.recent_steps[-STEPS_SHOWN:]
        ],
        "evictions": [
            {"what": each.what, "pages": list(each.pages), "seconds_ago": round(now - each.time, 1)}
            for each in picture.evictions
        ],
        "snapshot_pages": picture.snapshot_pages,
    }
