"""Flags that several commands share. Each also reads TOKENLOOM_<NAME> from the environment."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from tokenloom.options import Options

MODEL_HELP = "A Hub id, a folder, a GGUF file, or owner/name:Q4_K_M for one on the Hub."
ENGINE_HELP = {
    "device": "auto is CUDA where there is one.",
    "dtype": "auto is the checkpoint's own on CPU, and bf16 on CUDA.",
    "quantize": "Round the weights as they load: int8 to half their size, int4 to a third. Both are faster.",
    "kernels": "reference is plain PyTorch: slow, and not exact.",
    "threads": "CPU threads. By default, one for each core.",
    "max_context": "Tokens in a prompt and its reply together. By default, the most that fits.",
    "kv_cache_tokens": "Size of the KV cache. By default, chosen from free memory.",
    "kv_dtype": "auto keeps keys and values in --dtype. int8 takes half the memory, and is faster when long.",
    "max_step_tokens": "Tokens computed in one step. Fewer keeps streams smoother while a prompt is read.",
    "max_queue": "Requests that may be running or waiting. Each choice counts.",
    "step_timeout": "Seconds after which a step counts as hung, and the engine as failed.",
    "tool_stream": "Stream the arguments of tool calls as they are written, unless a request says otherwise.",
    "prefix_cache": "Reuse the keys and values of text that was seen before.",
    "cache_dir": "Keep the prefix cache in this folder too, across restarts. It holds conversation data.",
    "cache_dir_size": "The most that --cache-dir holds.",
    "cache_ttl": "Drop cached text, on disk too, that hasn't been used for so many seconds.",
    "draft": "A smaller model with the same tokenizer, to guess tokens for this one.",
    "speculate": "auto guesses when that pays. off, or a fixed number of guesses, is for experiments.",
    "exact": "On CUDA, use kernels whose results don't depend on the batch. The CPU's never do.",
    "cuda_graphs": "Replay small steps as CUDA graphs.",
    "gpu_memory_fraction": "The share of the GPU's free memory that weights, steps and the KV cache take.",
}


def flag(name: str, text: str, *spellings: str, **more: Any) -> Any:
    return typer.Option(*spellings, help=text, envvar=f"TOKENLOOM_{name.upper()}", **more)


Model = Annotated[str, flag("model", MODEL_HELP)]
Url = Annotated[str | None, flag("url", "Ask this OpenAI-compatible server, and load no model.")]
ApiKey = Annotated[str | None, flag("api_key", "For the server at --url.")]
EmbeddingModel = Annotated[str | None, flag("embedding_model", "A BERT sentence encoder, for embeddings.")]
MaxTokens = Annotated[int | None, flag("max_tokens", "The longest reply.", min=1)]
Temperature = Annotated[float | None, flag("temperature", "0 is greedy. By default, the model's own.")]
Seed = Annotated[int | None, flag("seed", "The same seed gives the same reply.")]


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows each field of Options as a flag, and hands them to the command as its `options`."""

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        options = Options(**{option.name: arguments.pop(option.name) for option in fields(Options)})
        command(options=options, **arguments)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
    shared = [
        inspect.Parameter(
            option.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=Annotated[
                option.type, flag(option.name, ENGINE_HELP[option.name], rich_help_panel="Engine")
            ],
        )
        for option in fields(Options)
    ]
    vars(gather)["__signature__"] = inspect.Signature([*own, *shared])
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *shared]}
    return gather
