"""Runs a model's chat template, in a sandbox, with what its author could count on finding there."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom.errors import LoadError, RequestError

# It marks the assistant's words for training, and renders them unchanged.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(
        self, source: str, special_tokens: dict[str, str], name: str = "The model's chat template"
    ) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = to_json
        names = {
            "raise_exception": raise_exception,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        source = GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template = environment.from_string(source, globals=names | special_tokens)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"{name} has an error on line {error.lineno}: {error.message} "
                "Mend it, or download the model again."
            ) from error

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(
                f"The model's chat template refused these messages: {error}", "messages"
            ) from error
