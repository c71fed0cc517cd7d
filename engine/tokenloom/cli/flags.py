"""Flags that several commands share. Each also reads TOKENLOOM_<NAME> from the environment."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from tokenloom.cli.help import COMMON
from tokenloom.options import DEFAULT_MODEL, Options

MODEL_HELP = "A Hub id, a folder, a GGUF file, or owner/name:Q4_K_M for one on the Hub."
# By the group that --help shows them in. A flag's meaning is what giving it does.
ENGINE_HELP = {
    COMMON: {
        "quantize": "Round the weights as they load: int8 to half their size, int4 to a third.",
        "max_context": "Tokens in a prompt and its reply together. By default, the most that fits.",
        "device": "auto is CUDA where there is one.",
        "threads": "The most CPU threads. By default, one for each core.",
        "chat_template": "A Jinja file, in place of the model's own template.",
    },
    "Memory": {
        "max_memory": "The most that weights and KV caches take, such as 8GB.",
        "dtype": "auto is the model's own on CPU, and bf16 on CUDA.",
        "kv_cache_tokens": "Size of the KV cache. By default, from free memory.",
        "kv_dtype": "int8 halves the KV cache, and is faster when long.",
    },
    "Prefix cache": {
        "prefix_cache": "Compute every prompt from its start.",
        "cache_dir": "Keep the cache in this folder too, across restarts. It holds conversation data.",
        "cache_dir_size": "The most that --cache-dir holds.",
        "cache_ttl": "Drop cached text that is unused for so many seconds.",
    },
    "Speed": {
        "draft": "A smaller model with the same tokenizer, to guess tokens.",
        "speculate": "auto guesses when that pays. Or off, or a number.",
        "max_step_tokens": "Tokens in one step. Fewer keeps streams smoother.",
        "kernels": "reference is plain PyTorch: slow, and not exact.",
    },
    "Serving": {
        "tool_stream": "Stream tool calls' arguments as they are written.",
        "max_queue": "Choices that may be running or waiting.",
        "step_timeout": "Seconds after which a step counts as hung.",
    },
    "CUDA": {
        "exact": "Make replies independent of the batch, as on the CPU.",
        "cuda_graphs": "Don't replay small steps as CUDA graphs.",
        "gpu_memory_fraction": "The share of the GPU's free memory to take.",
    },
}
# The fields of a request for which `serve` takes a default.
SAMPLING = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def flag(name: str, text: str, *spellings: str, **more: Any) -> Any:
    return typer.Option(*spellings, help=text, envvar=f"TOKENLOOM_{name.upper()}", **more)


Model = Annotated[str | None, flag("model", f"{MODEL_HELP} By default, {DEFAULT_MODEL}.")]
Url = Annotated[str | None, flag("url", "Ask this OpenAI-compatible server, and load no model.")]
ApiKey = Annotated[str | None, flag("api_key", "For the server at --url.")]
EmbeddingModel = Annotated[str | None, flag("embedding_model", "A BERT sentence encoder, for embeddings.")]
MaxTokens = Annotated[int | None, flag("max_tokens", "The longest reply.", min=1)]
Temperature = Annotated[float | None, flag("temperature", "0 is greedy. By default, the model's own.")]
GreedyTemperature = Annotated[float, flag("temperature", "0 is greedy.")]
Seed = Annotated[int | None, flag("seed", "The same seed gives the same reply.")]


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows each field of Options as a flag, and hands them to the command as its `options`."""

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        options = Options(**{option.name: arguments.pop(option.name) for option in fields(Options)})
        command(options=options, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    options = {option.name: option for option in fields(Options)}
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=options[name].default,
            annotation=Annotated[options[name].type, flag(name, text, rich_help_panel=group)],
        )
        for group, texts in ENGINE_HELP.items()
        for name, text in texts.items()
    ]
    vars(gather)["__signature__"] = inspect.Signature([*own, *shared])
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    return gather
