"""Writes the settings that point each coding agent at a server. None of them asks for the context itself."""

import json
import shlex
from collections.abc import Callable
from typing import NamedTuple

KEY_VARIABLE = "TOKENLOOM_API_KEY"  # each agent reads the key from there, so that its file holds none


class Served(NamedTuple):
    url: str  # which ends in /v1
    contexts: dict[str, int]  # by model. The agent starts with the first
    needs_key: bool

    @property
    def model(self) -> str:
        return next(iter(self.contexts))

    @property
    def context(self) -> int:
        return self.contexts[self.model]


class Settings(NamedTuple):
    file: str  # in the home folder
    text: str
    command: str  # that then starts the agent


def longest_reply(context: int) -> int:
    """Agents keep this much of the context free, so it must be a small part of it."""
    return min(context // 4, 16_384)


def as_json(settings: object) -> str:
    return json.dumps(settings, indent=2, ensure_ascii=False)


def codex(served: Served) -> Settings:
    lines = [
        f"model = {as_json(served.model)}",  # JSON's strings are TOML's too
        'model_provider = "tokenloom"',
        f"model_context_window = {served.context}",
        "",
        "[model_providers.tokenloom]",
        'name = "tokenloom"',
        f"base_url = {as_json(served.url)}",
        'wire_api = "responses"',
        *([f'env_key = "{KEY_VARIABLE}"'] if served.needs_key else []),
    ]
    return Settings(".codex/config.toml", "\n".join(lines), "codex")


def opencode(served: Served) -> Settings:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": served.url}
        | ({"apiKey": f"{{env:{KEY_VARIABLE}}}"} if served.needs_key else {}),
        "models": {
            model: {"limit": {"context": context, "output": longest_reply(context)}}
            for model, context in served.contexts.items()
        },
    }
    settings = {"model": f"tokenloom/{served.model}", "provider": {"tokenloom": provider}}
    return Settings(".config/opencode/opencode.json", as_json(settings), "opencode")


def qwen(served: Served) -> Settings:
    key = f"${KEY_VARIABLE}" if served.needs_key else "unused"
    settings = {
        "security": {"auth": {"selectedType": "openai", "baseUrl": served.url, "apiKey": key}},
        "model": {"name": served.model, "generationConfig": {"contextWindowSize": served.context}},
    }
    return Settings(".qwen/settings.json", as_json(settings), "qwen")


def pi(served: Served) -> Settings:
    provider = {
        "baseUrl": served.url,
        "api": "openai-completions",
        "apiKey": KEY_VARIABLE if served.needs_key else "unused",
        "models": [
            {"id": model, "contextWindow": context, "maxTokens": longest_reply(context)}
            for model, context in served.contexts.items()
        ],
    }
    command = f"pi --provider tokenloom --model {shlex.quote(served.model)}"
    return Settings(".pi/agent/models.json", as_json({"providers": {"tokenloom": provider}}), command)


def claude(served: Served) -> Settings:
    # It asks for a small model for odd jobs. Were that name unknown, the server would swap to its first.
    roles = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("OPUS", "SONNET", "HAIKU"))]
    variables = {
        "ANTHROPIC_BASE_URL": served.url.removesuffix("/v1"),
        **dict.fromkeys(roles, served.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(served.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(longest_reply(served.context)),
    }
    if served.needs_key:
        settings = {"env": variables, "apiKeyHelper": f"printenv {KEY_VARIABLE}"}
    else:
        settings = {"env": variables | {"ANTHROPIC_AUTH_TOKEN": "unused"}}
    return Settings(".claude/settings.json", as_json(settings), "claude")


AGENTS: dict[str, Callable[[Served], Settings]] = {
    writer.__name__: writer for writer in (codex, opencode, qwen, pi, claude)
}
