"""The form of an answer, in the fields that vLLM and llama-server have beside `response_format`."""

import json
from collections.abc import Callable
from contextlib import suppress

from tokenloom.errors import RequestError
from tokenloom.protocols.fields import read_output
from tokenloom.protocols.wire import Json
from tokenloom.text.conversation import Output
from tokenloom.text.formats.calls import escaped
from tokenloom.text.schemas import require_small

ANY_OBJECT = {"type": "object"}


def by_schema(schema: object, field: str) -> Output:
    if isinstance(schema, str):
        with suppress(ValueError):
            schema = json.loads(schema)
    if not isinstance(schema, dict):
        raise RequestError(f"{field} must be a JSON schema, as an object or as its text.", field)
    require_small(schema, field)
    return Output(field, schema)


def by_regex(regex: object, field: str) -> Output:
    if not isinstance(regex, str):
        raise RequestError(f"{field} must be a string.", field)
    return Output(field, regex=regex)


def by_choice(texts: object, field: str) -> Output:
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise RequestError(f"{field} must be a list of strings.", field)
    return Output(field, regex=f"({'|'.join(map(escaped, texts))})")


Reader = Callable[[object, str], Output]
FORMS: dict[str, Reader] = {
    "json_schema": by_schema,
    "guided_json": by_schema,
    "guided_regex": by_regex,
    "guided_choice": by_choice,
    "structured_outputs.json": by_schema,
    "structured_outputs.json_object": lambda _, field: Output(field, ANY_OBJECT),
    "structured_outputs.regex": by_regex,
    "structured_outputs.choice": by_choice,
}
# JSON is always written in one way, with no spare whitespace, and with no keys that its schema lacks.
ALWAYS_SO = ("structured_outputs.disable_any_whitespace", "structured_outputs.disable_additional_properties")


def read_answer_form(response_format: Json, structured_outputs: Json, others: Json) -> Output | None:
    """Clients that serve many servers say one thing in several fields. Two different things are refused."""
    given = others | {f"structured_outputs.{key}": value for key, value in structured_outputs.items()}
    outputs = [form] if (form := read_output(response_format, "response_format")) else []
    for field, value in given.items():
        if not value or field in ALWAYS_SO:
            continue
        if field not in FORMS:
            raise RequestError(f"{field} is not supported. Leave it out.", field)
        outputs.append(FORMS[field](value, field))
    outputs = [output for output in outputs if output.schema != ANY_OBJECT] or outputs
    for other in outputs[1:]:
        if (other.schema, other.regex) != (outputs[0].schema, outputs[0].regex):
            message = f"{outputs[0].field} and {other.field} ask for different forms. Leave one out."
            raise RequestError(message, other.field)
    return outputs[0] if outputs else None
