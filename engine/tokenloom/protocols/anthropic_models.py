"""Both OpenAI's and Anthropic's clients ask /v1/models, so one body has the fields that each looks for."""

from datetime import UTC, datetime

from tokenloom.protocols.wire import Json


def model_card(card: Json) -> Json:
    """`card` is in OpenAI's terms. A prompt and its reply share one context, so that limits either."""
    return card | {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
        "max_tokens": card["max_model_len"],
    }


def model_list(cards: list[Json]) -> Json:
    """There is only ever one page."""
    return {
        "object": "list",
        "data": [model_card(card) for card in cards],
        "has_more": False,
        "first_id": cards[0]["id"],
        "last_id": cards[-1]["id"],
    }
